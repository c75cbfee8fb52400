"""A client of an OpenAI-compatible server, which keeps to a rate and tries again."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from rlcore.config import Count, NonNegative, Positive, Whole
from rlcore.errors import Outage
from rlcore_algos.remote import check_url, check_variable, describe_fault, open_session, request_options, secret

_PASSING = {408, 409, 429, *range(500, 600)}
_LONGEST_WAIT_S = 60
_BAD_REQUEST = {400, 413, 422}
# How servers say that a question is too long, or that their content filter has stopped it.
_ABOUT_THE_TEXT = re.compile(
    r"(?i)context.(length|window|size)|too.long|longer than|input token count|content.(filter|policy|management)"
)


class TextRefused(Exception):
    """The server works, and says that it will not take this text."""


class BadRequest(Outage):
    """The server rejects the request, and does not say that its text is the cause."""


@dataclass
class Endpoint:
    url: str  # up to /chat/completions, as in http://127.0.0.1:8000/v1
    model: str  # the server's name for the judge
    api_key_env: str | None = None  # the name of the variable that holds the key, so that no file of the run does
    request: dict[str, Any] = field(default_factory=dict)  # further fields of each one; one that is null is left out
    max_concurrency: Count = 64  # calls at once
    requests_per_minute: Positive | None = None  # retries included
    timeout_s: Positive = 120.0  # for each attempt
    retries: Whole = 4  # of a failed request
    backoff_s: NonNegative = 1.0  # before the first retry; it doubles, unless the server asks for longer

    def __post_init__(self) -> None:
        check_url(self.url)
        if self.api_key_env:
            check_variable(self.api_key_env)
        self._session: aiohttp.ClientSession | None = None
        self._room, self._next_start = asyncio.Semaphore(self.max_concurrency), 0.0

    def key(self) -> str:
        return secret(self.api_key_env) if self.api_key_env else ""

    async def ask(self, question: str | list[dict[str, Any]]) -> str:
        """Returns the answer's text, or raises TextRefused or Outage. A list holds the question's content parts."""
        fields = {"model": self.model, "temperature": 0, "messages": [{"role": "user", "content": question}]}
        body = {name: value for name, value in (fields | self.request).items() if value is not None}
        async with self._room:
            for attempt in range(self.retries + 1):
                status, text, asked_wait = await self._post(body)
                if status == 200:
                    return self._content(text)
                outcome = f"status {status}" if status else "no answer"
                fault = f"{self.url} gave {outcome} at try {attempt + 1}: {self.excerpt(text)}"
                if status == 413 or (status in (*_BAD_REQUEST, 500) and _ABOUT_THE_TEXT.search(text)):
                    raise TextRefused(fault)
                if status in _BAD_REQUEST:
                    raise BadRequest(fault)
                if (status and status not in _PASSING) or attempt == self.retries:
                    break
                await asyncio.sleep(min(max(self.backoff_s * 2**attempt, asked_wait), _LONGEST_WAIT_S))
        raise Outage(fault)

    def excerpt(self, text: str) -> str:
        """For a message, and so without the key, which a server may repeat."""
        text = text.replace(key, "...") if (key := self.key()) else text
        return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post(self, body: dict[str, Any]) -> tuple[int, str, float]:
        """The status, which is 0 without an answer, the text, and the seconds that the server asks to wait."""
        if self.requests_per_minute:
            start = max(self._next_start, now := time.monotonic())
            self._next_start = start + 60 / self.requests_per_minute
            await asyncio.sleep(start - now)
        self._session = self._session or open_session(self.timeout_s)
        url = f"{self.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        try:
            async with self._session.post(url, json=body, **request_options(url, self.key())) as reply:
                wait = reply.headers.get("Retry-After", "")
                return reply.status, await reply.text(errors="replace"), float(wait) if wait.isdecimal() else 0
        except TimeoutError:
            return 0, f"it ran past timeout_s={self.timeout_s}.", 0
        except aiohttp.ClientError as error:
            return 0, describe_fault(error), 0

    def _content(self, text: str) -> str:
        try:
            choice = json.loads(text)["choices"][0]
            if choice.get("finish_reason") == "length":
                raise Outage("its answer was cut off. Raise request.max_tokens or request.max_completion_tokens.")
            if choice.get("finish_reason") == "content_filter":
                raise TextRefused("its content filter stopped the answer.")
            content = choice["message"]["content"]
            if isinstance(content, list):  # parts of other types hold the judge's reasoning
                content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
            return content.strip()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Outage(f"its answer is no chat completion with text: {self.excerpt(text)}") from None
