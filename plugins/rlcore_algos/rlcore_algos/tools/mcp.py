"""Offers the tools of a server that speaks the Model Context Protocol (MCP)."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from rlcore import ToolResult, UsageError
from rlcore.config import Count, Whole
from rlcore.errors import Outage, suggest
from rlcore_algos.remote import check_url, is_local, retrying, secret
from rlcore_algos.tools.functions import BaseTool
from rlcore_algos.tools.mcp_connection import START_S, Connection, NotConnected, first_cause
from rlcore_algos.tools.mcp_results import read_result


@dataclass
class Mcp(BaseTool):
    """Offers an MCP server's tools. All episodes share one connection, which is opened again if it breaks."""

    command: list[str] = field(default_factory=list)  # This command, with its arguments, starts a server on stdio.
    url: str | None = None  # This is the address of a server that uses streamable HTTP.
    env: list[str] = field(default_factory=list)  # `command` gets the environment variables with these names.
    api_key_env: str | None = None  # This names the environment variable that holds a bearer token for `url`.
    functions: list[str] = field(default_factory=list)  # Only these tools are offered. An empty list offers all.
    max_concurrency: Count = 64  # At most this many calls run at once.
    retries: Whole = 4  # A call that did not reach the server is retried this often, within agent.tool_timeout_s.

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
        self._connections: list[Connection] = []  # new calls use the last one

    async def schemas(self) -> list[dict[str, Any]]:
        """Ask the server for its tools, and return the chosen ones in OpenAI's format."""
        try:
            async with asyncio.timeout(START_S), self._connected() as client:
                pages = [await client.list_tools()]
                while cursor := pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=cursor))
        except Exception as error:
            raise UsageError(
                f"The MCP server {self._server} lists no tools: {first_cause(error)!r}. Check its settings."
            ) from None
        tools = {tool.name: tool for page in pages for tool in page.tools}
        if unknown := sorted(set(self.functions) - tools.keys()):
            raise UsageError(f"The MCP server has no tool {unknown[0]}. {suggest(unknown[0], tools)}")
        chosen = [tools[name] for name in self.functions or tools]
        functions = [{"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in chosen]
        return [{"type": "function", "function": function} for function in functions]

    async def execute(self, state: Any, name: str, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        """Call one of the server's tools. Raise Outage if the server cannot be reached after the retries."""
        try:
            result: Any = await retrying(self.retries, on=NotConnected)(self._call, name, arguments | kwargs)
        except NotConnected as error:
            raise Outage(f"The MCP server {self._server} cannot be reached: {error}.") from None
        shown = read_result(result)
        if result.is_error:
            raise RuntimeError(shown.text)
        return shown

    async def close(self) -> None:
        """Close every connection, which also stops a server on stdio."""
        while self._connections:
            await self._connections.pop().close()

    @property
    def _server(self) -> str:
        return self.url or self.command[0]

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Make one attempt. Raise NotConnected only if the server has not run the call, so that no call runs twice."""
        import httpx2
        from mcp import ConnectionClosedError, MCPError, SessionNotFoundError

        if not (self._connections and self._connections[-1].is_usable):
            self._connections = [each for each in self._connections if not each.is_closed]
            self._connections.append(Connection(self._connected))
        connection = self._connections[-1]
        async with connection.client() as client:
            try:
                return await client.call_tool(name, arguments)
            except SessionNotFoundError:
                connection.retire()
                raise NotConnected("it forgot its session") from None
            except ConnectionClosedError as error:
                connection.retire()
                if isinstance(error.__cause__, httpx2.ConnectError):
                    raise NotConnected("it refuses connections") from None
                raise Outage(f"The connection to the MCP server {self._server} broke during a call.") from None
            except MCPError:
                # The SDK reports an HTTP status as it does a bad call. A request that cannot be wrong tells them apart.
                if await _answers(client):
                    raise
                connection.retire()
        raise Outage(f"The MCP server {self._server} answers every request with an error.")

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        async with AsyncExitStack() as stack:
            if self.url:
                http = httpx2.AsyncClient(
                    headers=self.headers,
                    timeout=None,
                    trust_env=not is_local(self.url),
                    event_hooks={"response": [_mark_lost_session]},
                )
                transport: Any = streamable_http_client(
                    self.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=None,  # the default of 1 MiB is less than a screenshot
                    keep_open_on_network_error=True,  # or one failed request would end all the others
                )
            else:
                server = StdioServerParameters(command=self.command[0], args=self.command[1:], env=self.variables)
                transport = stdio_client(server, sys.__stderr__ or sys.stderr)  # a notebook's stderr is no file
            yield await stack.enter_async_context(Client(transport))


async def _mark_lost_session(response: Any) -> None:
    """Turn a 400 about an unknown session into the 404 that the protocol specifies and the SDK recognises."""
    if response.status_code == 400 and "mcp-session-id" in response.request.headers:
        await response.aread()
        if re.search(r"(?i)session[ -]id|session not found|not initialized", response.text):
            response.status_code = 404


async def _answers(client: Any) -> bool:
    from mcp import MCPError

    try:
        await client.list_tools(cache_mode="bypass")
    except MCPError:
        return False
    return True
