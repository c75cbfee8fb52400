"""A server on the official SDK: on stdio, or on HTTP at the port given."""

import os
import sys

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool()
def act(how: str):
    """Reads a variable, draws, refuses or dies."""
    if how == "die":
        os._exit(1)
    if how == "refuse":
        raise ToolError("Not today")
    return Image(data=b"pixels", format="png") if how == "draw" else os.environ.get(how, "unset")


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
