"""The tools of a server that speaks the Model Context Protocol."""

import asyncio
import base64
import json
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from rlcore import ToolResult, UsageError
from rlcore.config import Count
from rlcore.errors import suggest
from rlcore_algos.calling import detach
from rlcore_algos.remote import check_url, secret
from rlcore_algos.tools.functions import BaseTool

_START_S = 120


@dataclass
class Mcp(BaseTool):
    """All episodes share one connection, which is made again if it breaks."""

    command: list[str] = field(default_factory=list)  # that starts a server on stdio, with its arguments
    url: str | None = None  # of one on streamable HTTP
    env: list[str] = field(default_factory=list)  # the names of the variables that `command` gets
    api_key_env: str | None = None  # the name of the one that holds a bearer token for `url`
    functions: list[str] = field(default_factory=list)  # those to offer; none is all
    max_concurrency: Count = 64  # calls at once

    gives_rewards = False

    def __post_init__(self) -> None:
        if not find_spec("mcp"):
            raise UsageError("The tool mcp needs the package mcp. Install rlcore-algos with its extra `mcp`.")
        if bool(self.command) == bool(self.url):
            raise ValueError("set either command or url.")
        if self.url:
            check_url(self.url)
        self.variables = {name: secret(name, "env") for name in self.env}
        self.headers = {"Authorization": f"Bearer {secret(self.api_key_env)}"} if self.api_key_env else {}
        self._holder: asyncio.Task[None] | None = None
        self._leave = asyncio.Event()

    async def schemas(self) -> list[dict[str, Any]]:
        try:
            async with asyncio.timeout(_START_S), self._connected() as client:
                pages = [await client.list_tools()]
                while cursor := pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=cursor))
        except Exception as error:
            server = self.url or self.command[0]
            raise UsageError(
                f"The MCP server {server} lists no tools: {_cause(error)!r}. Check its settings."
            ) from None
        tools = {tool.name: tool for page in pages for tool in page.tools}
        for name in sorted(set(self.functions) - tools.keys()):
            raise UsageError(f"The MCP server has no tool {name}. {suggest(name, tools)}")
        chosen = [tools[name] for name in self.functions or tools]
        functions = [{"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in chosen]
        return [{"type": "function", "function": function} for function in functions]

    async def execute(self, state: Any, name: str, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        from mcp import MCPError, types

        if self._holder is None or self._holder.done() or self._leave.is_set():
            self._client, self._leave = asyncio.get_running_loop().create_future(), asyncio.Event()
            self._holder = detach(self._hold(self._client, self._leave))
        leave = self._leave
        try:
            result = await (await asyncio.shield(self._client)).call_tool(name, arguments | kwargs)
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED:
                leave.set()
            raise
        parts: list[Any] = [getattr(part, "resource", part) for part in result.content]
        images = [base64.b64decode(part.data) for part in parts if isinstance(part, types.ImageContent)]
        others = (part for part in parts if not isinstance(part, types.ImageContent))
        text = "\n".join(getattr(part, "text", f"[{getattr(part, 'uri', 'audio')}]") for part in others)
        if not parts and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        return ToolResult(text, images)

    async def close(self) -> None:
        if holder := self._holder:
            self._leave.set()
            if not self._client.done():
                holder.cancel()
            await asyncio.wait([holder])

    async def _hold(self, ready: asyncio.Future[Any], leave: asyncio.Event) -> None:
        """The SDK wants a connection opened and closed by one task."""
        try:
            async with self._connected() as client:
                ready.set_result(client)
                await leave.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(ConnectionError(f"the server cannot be reached ({type(_cause(error)).__name__})"))

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        async with AsyncExitStack() as stack:
            if self.url:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=self.headers, timeout=None))
                transport: Any = streamable_http_client(self.url, http_client=http)
            else:
                server = StdioServerParameters(command=self.command[0], args=self.command[1:], env=self.variables)
                transport = stdio_client(server, sys.__stderr__ or sys.stderr)  # a notebook's has no descriptor
            yield await stack.enter_async_context(Client(transport))


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
