"""Builds tools from a tool config file in verl's format."""

import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rlcore import ToolResult, UsageError
from rlcore.config import build_component, load_target
from rlcore.runtime import resolved
from rlcore_algos.tools.functions import BaseTool

_SHIPPED = {  # Each of verl's classes maps to rlcore's tool, and each of its settings to that tool's option.
    "verl.tools.search_tool.SearchTool": ("search", {"retrieval_service_url": "url", "topk": "top_k"}),
    "verl.tools.sandbox_fusion_tools.SandboxFusionTool": (
        "sandbox",
        {
            "sandbox_fusion_url": "url",
            "default_timeout": "timeout_s",
            "default_language": "language",
            "memory_limit_mb": "memory_mb",
        },
    ),
}


def read_tool_config(path: str) -> list[Any]:
    """Return the tools that the YAML file lists. verl's own search, sandbox and MCP tools become rlcore's."""
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.load(Path(path).expanduser()), resolve=True)
        return [tool for i, entry in enumerate(settings["tools"]) for tool in _tools(entry, f"{path}: tools[{i}]")]
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"agent.tool_config_path: {path} cannot be used: {type(error).__name__}: {error}. It must list `tools`, "
            "each with class_name and config."
        ) from error


def _tools(entry: dict[str, Any], section: str) -> list[Any]:
    config = entry.get("config") or {}
    schema = entry.get("tool_schema")
    limit = {"max_concurrency": config["rate_limit"]} if "rate_limit" in config else {}
    if config.get("type") == "mcp":
        servers = json.loads(Path(entry["mcp"]["mcp_servers_config_path"]).expanduser().read_text())["mcpServers"]
        chosen = entry["mcp"].get("tool_selected_list")
        return [_Described(_mcp(server, limit, section), chosen=chosen) for server in servers.values()]
    if entry["class_name"] in _SHIPPED:
        name, keys = _SHIPPED[entry["class_name"]]
        options = {ours: config[theirs] for theirs, ours in keys.items() if theirs in config}
        return [_Described(build_component("tool", name, options | limit, section), schema)]
    cls = load_target(":".join(entry["class_name"].rsplit(".", 1)))
    schema = schema and load_target("verl.tools.schemas:OpenAIFunctionToolSchema").model_validate(schema)
    return [_Subclass(cls(config=config, tool_schema=schema))]


def _mcp(server: dict[str, Any], limit: dict[str, Any], section: str) -> Any:
    """Build an MCP tool. Its secrets are set afterwards, so that they stay in their own file and out of the options."""
    place = {"url": server["url"]} if "url" in server else {"command": [server["command"], *server.get("args", ())]}
    tool = build_component("tool", "mcp", place | limit, section)
    tool.variables = server.get("env") or {}
    tool.headers = server.get("headers") or {}
    if token := server.get("auth_token"):
        tool.headers["Authorization"] = f"Bearer {token}"
    return tool


class _Described:
    """Offers a shipped tool under the file's schema, or with only the functions that the file chooses."""

    def __init__(self, tool: Any, schema: Any = None, chosen: Any = None) -> None:
        self._tool = tool
        self._schema = schema
        self._chosen = chosen

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tool"), name)

    async def schemas(self) -> list[dict[str, Any]]:
        own = await self._tool.schemas()
        if not self._schema:
            return [each for each in own if not self._chosen or each["function"]["name"] in self._chosen]
        given, taken = (list(each["function"]["parameters"]["properties"]) for each in (self._schema, own[0]))
        if given != taken:
            raise UsageError(f"agent.tool_config_path: a tool_schema has the parameters {given}. Make them {taken}.")
        return [self._schema]


class _Subclass(BaseTool):
    """Adapts a user's subclass of verl's BaseTool to the Tool contract."""

    def __init__(self, tool: Any) -> None:
        self._tool = tool

    async def schemas(self) -> list[dict[str, Any]]:
        return [self._tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)]

    async def create(self, **kwargs: Any) -> Any:
        made = await resolved(self._tool.create(create_kwargs=kwargs))
        return made[0] if isinstance(made, tuple) else made

    async def execute(self, state: Any, name: str, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        response, reward, _ = await resolved(self._tool.execute(state, arguments, **kwargs))
        text = response if isinstance(response, str) else response.text or ""
        return ToolResult(text, getattr(response, "image", None) or [], reward)

    async def release(self, state: Any, **kwargs: Any) -> None:
        await resolved(self._tool.release(state, **kwargs))
