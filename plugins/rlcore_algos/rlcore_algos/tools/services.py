"""Tools that an HTTP service carries out: a retriever, and SandboxFusion."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import aiohttp

from rlcore.config import Count, Positive, Whole
from rlcore.errors import Outage
from rlcore_algos.remote import check_url, describe_fault, open_session, request_options, secret
from rlcore_algos.tools.functions import FunctionTool

_BAD_ARGUMENTS = (400, 413, 422)


@dataclass
class Service(FunctionTool):
    url: str  # of the service
    api_key_env: str | None = None  # the name of the variable that holds a bearer token
    max_concurrency: Count = 64  # calls at once
    retries: Whole = 2  # within agent.tool_timeout_s

    def __post_init__(self) -> None:
        check_url(self.url)
        self._key = secret(self.api_key_env) if self.api_key_env else ""
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post(self, body: dict[str, Any]) -> Any:
        """Raises Outage, unless the model's arguments may have caused the failure."""
        self._session = self._session or open_session()
        for attempt in range(self.retries + 1):
            await asyncio.sleep(0.25 * (2**attempt - 1))
            try:
                async with self._session.post(self.url, json=body, **request_options(self.url, self._key)) as reply:
                    if (status := reply.status) == 200:
                        return json.loads(await reply.read())
                    fault = f"status {status}"  # without its text, which may repeat the key
                    if status < 500 and status not in (408, 429):
                        break
            except aiohttp.ClientError as error:
                status = 0
                fault = f"no answer ({describe_fault(error)})"
        if status in _BAD_ARGUMENTS:
            raise ValueError(f"the service gave {fault}")
        if status == 500:  # a handler that raises on odd arguments gives this too
            raise ConnectionError(f"the service gave {fault}")
        raise Outage(f"{self.url} gave {fault}.")


@dataclass
class Search(Service):
    """Speaks the protocol of Search-R1's retriever."""

    top_k: Count = 3  # passages a query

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
    """Speaks the protocol of SandboxFusion's /run_code."""

    language: str = "python"  # of the code
    timeout_s: Positive = 10.0  # for each call
    memory_mb: Count = 1024  # for each call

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
