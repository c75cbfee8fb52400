"""Defines the tools that call an HTTP service: a retriever and SandboxFusion."""

import json
from dataclasses import dataclass
from typing import Any

import aiohttp

from rlcore.config import Count, Positive, Whole
from rlcore.errors import Outage
from rlcore_algos.remote import check_url, describe_fault, open_session, request_options, retrying, secret
from rlcore_algos.tools.functions import FunctionTool

_BAD_ARGUMENTS = (400, 413, 422)


class _RequestFailed(Exception):
    def __init__(self, fault: str, status: int = 0) -> None:
        super().__init__(fault)
        self.status = status


class _TemporaryFailure(_RequestFailed):
    """The same request may succeed later."""


@dataclass
class Service(FunctionTool):
    """Posts JSON to one URL for its subclass, and retries temporary failures."""

    url: str  # This is the address of the service.
    api_key_env: str | None = None  # This names the environment variable that holds a bearer token.
    max_concurrency: Count = 64  # At most this many calls run at once.
    retries: Whole = 2  # A call that fails for a temporary reason is retried this often, within agent.tool_timeout_s.

    def __post_init__(self) -> None:
        check_url(self.url)
        self._key = secret(self.api_key_env) if self.api_key_env else ""
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        """Close the HTTP session, if a call has opened one."""
        if self._session:
            await self._session.close()

    async def _post(self, body: dict[str, Any]) -> Any:
        """Return the service's JSON. A failure raises Outage, unless the model's arguments may have caused it."""
        try:
            return await retrying(self.retries, on=_TemporaryFailure)(self._attempt, body)
        except _RequestFailed as failure:
            status = failure.status
            fault = str(failure)
        if status in _BAD_ARGUMENTS:
            raise ValueError(f"the service gave {fault}")
        if status == 500:  # a handler that raises on odd arguments gives this too
            raise ConnectionError(f"the service gave {fault}")
        raise Outage(f"{self.url} gave {fault}.")

    async def _attempt(self, body: dict[str, Any]) -> Any:
        self._session = self._session or open_session()
        try:
            async with self._session.post(self.url, json=body, **request_options(self.url, self._key)) as reply:
                if reply.status == 200:
                    return json.loads(await reply.read())
        except aiohttp.ClientError as error:
            raise _TemporaryFailure(f"no answer ({describe_fault(error)})") from None
        fault = f"status {reply.status}"  # The reply's text is left out, since it may repeat the key.
        if reply.status >= 500 or reply.status in (408, 429):
            raise _TemporaryFailure(fault, reply.status)
        raise _RequestFailed(fault, reply.status)


@dataclass
class Search(Service):
    """Searches a retriever that speaks Search-R1's protocol."""

    top_k: Count = 3  # Each query returns this many passages.

    def __post_init__(self) -> None:
        super().__post_init__()
        FunctionTool.__init__(self, self.search)

    async def search(self, query_list: list[str]) -> str:
        """Finds the passages that best match each query.

        Args:
            query_list: The queries, each a full question or phrase.
        """
        answer = await self._post({"queries": query_list, "topk": self.top_k, "return_scores": True})
        found = [[hit.get("document", hit)["contents"] for hit in hits] for hits in answer["result"]]
        listed = ["\n\n".join(f"Doc {rank}: {text}" for rank, text in enumerate(texts, 1)) for texts in found]
        return "\n---\n".join(text or "Nothing was found." for text in listed)


@dataclass
class Sandbox(Service):
    """Runs code on a server that speaks the protocol of SandboxFusion's /run_code."""

    language: str = "python"  # The server runs the code as this language.
    timeout_s: Positive = 10.0  # The code may compile for this many seconds, and run for as many.
    memory_mb: Count = 1024  # The code may use this many megabytes.

    def __post_init__(self) -> None:
        super().__post_init__()
        FunctionTool.__init__(self, self.code_interpreter)

    async def code_interpreter(self, code: str) -> str:
        """Runs code, and returns what it prints.

        Args:
            code: The program.
        """
        limits = {"compile_timeout": self.timeout_s, "run_timeout": self.timeout_s, "memory_limit_MB": self.memory_mb}
        answer = await self._post({"code": code, "language": self.language, **limits})
        if answer["status"] == "SandboxError":
            raise Outage(f"{self.url} could not run the code: {answer.get('message')}")
        stages = [stage for key in ("compile_result", "run_result") if (stage := answer.get(key))]
        output = "".join(stage.get(stream) or "" for stage in stages for stream in ("stdout", "stderr"))
        is_late = any(stage.get("status") == "TimeLimitExceeded" for stage in stages)
        return output + (f"\nStopped: the code ran for more than {self.timeout_s:g} seconds." if is_late else "")
