"""Implements a client of an OpenAI-compatible server, with a rate limit and retries."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import tenacity

from rlcore.config import Count, NonNegative, Positive, Whole
from rlcore.errors import Outage
from rlcore_algos.remote import check_url, check_variable, describe_fault, open_session, request_options, secret

_TEMPORARY = {0, 408, 409, 429, *range(500, 600)}  # 0 stands for no answer
_LONGEST_WAIT_S = 60
_BAD_REQUEST = {400, 413, 422}
# Servers use these words when a question is too long, or when their content filter has stopped it.
_ABOUT_THE_TEXT = re.compile(
    r"(?i)context.(length|window|size)|too.long|longer than|input token count|content.(filter|policy|management)"
)


class TextRefused(Exception):
    """The server works, but it refuses this text because of its length or its content."""


class BadRequest(Outage):
    """The server rejects the request without saying that the text is the cause."""


class _TemporaryOutage(Outage):
    """The same request may succeed later."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


@dataclass
class Endpoint:
    """Asks a chat completions server single questions."""

    url: str  # This is the server's address without /chat/completions, as in http://127.0.0.1:8000/v1.
    model: str  # This is the server's name for the judge.
    api_key_env: str | None = None  # This names the environment variable that holds the key, which is never stored.
    request: dict[str, Any] = field(default_factory=dict)  # Each request gets these fields. Null removes a field.
    max_concurrency: Count = 64  # At most this many requests run at once.
    requests_per_minute: Positive | None = None  # This limits the rate of requests, retries included.
    timeout_s: Positive = 120.0  # Each attempt may take this many seconds.
    retries: Whole = 4  # A request that fails for a temporary reason is sent again up to this many times.
    backoff_s: NonNegative = 1.0  # The first retry waits this many seconds. The wait doubles, or follows Retry-After.

    def __post_init__(self) -> None:
        check_url(self.url)
        if self.api_key_env:
            check_variable(self.api_key_env)
        self._session: aiohttp.ClientSession | None = None
        self._slots = asyncio.Semaphore(self.max_concurrency)
        self._next_start = 0.0

    def key(self) -> str:
        """Read the API key from the environment, or return "" if none is configured."""
        return secret(self.api_key_env) if self.api_key_env else ""

    async def ask(self, question: str | list[dict[str, Any]]) -> str:
        """Return the answer's text, or raise TextRefused or Outage. A list holds the question's content parts."""
        fields = {"model": self.model, "temperature": 0, "messages": [{"role": "user", "content": question}]}
        body = {name: value for name, value in (fields | self.request).items() if value is not None}
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TemporaryOutage),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=self._wait_s,
            reraise=True,
        )
        async with self._slots:
            return await attempts(self._attempt, body, attempts)

    def excerpt(self, text: str) -> str:
        """Shorten a server's text for an error message, and remove the key, which a server may repeat."""
        text = text.replace(key, "...") if (key := self.key()) else text
        return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"

    async def close(self) -> None:
        """Close the HTTP session, if a request has opened one."""
        if self._session:
            await self._session.close()

    async def _attempt(self, body: dict[str, Any], attempts: tenacity.AsyncRetrying) -> str:
        status, text, retry_after_s = await self._post(body)
        if status == 200:
            return self._content(text)
        outcome = f"status {status}" if status else "no answer"
        fault = f"{self.url} gave {outcome} at try {attempts.statistics['attempt_number']}: {self.excerpt(text)}"
        if status == 413 or (status in (*_BAD_REQUEST, 500) and _ABOUT_THE_TEXT.search(text)):
            raise TextRefused(fault)
        if status in _BAD_REQUEST:
            raise BadRequest(fault)
        if status in _TEMPORARY:
            raise _TemporaryOutage(fault, retry_after_s)
        raise Outage(fault)

    def _wait_s(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, _TemporaryOutage)
        backoff_s = tenacity.wait_exponential(multiplier=self.backoff_s)(state)
        return min(max(backoff_s, error.retry_after_s), _LONGEST_WAIT_S)

    async def _post(self, body: dict[str, Any]) -> tuple[int, str, float]:
        """Send one request, and return its status, its text and the seconds that the server asks to wait.

        The status is 0 if there was no answer.
        """
        if self.requests_per_minute:
            now = time.monotonic()
            start = max(self._next_start, now)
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
            raise Outage(f"its answer is not a chat completion with text: {self.excerpt(text)}") from None
