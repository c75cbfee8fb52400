"""A server on the official SDK: on stdio, or on HTTP at the port given."""

import base64
import os
import sys

from mcp import types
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


@server.tool()
def report() -> types.CallToolResult:
    """Gives every kind of content."""

    def embedded(kind, data):
        resource = types.BlobResourceContents(uri="file:///a", mime_type=kind, blob=base64.b64encode(data).decode())
        return types.EmbeddedResource(resource=resource)

    content = [
        types.TextContent(text="Two rows."),
        embedded("image/png", b"pixels" * 200_000),
        embedded("text/csv", b"a,b"),
        embedded("application/zip", b"PK"),
        types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///b", text="A note.")),
        types.ResourceLink(uri="file:///c", name="More"),
    ]
    return types.CallToolResult(content=content, structured_content={"rows": [1, 2]})


@server.tool()
def count() -> list[int]:
    """Counts."""
    return [1, 2]


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
