"""The contract of a tool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rlcore.episodes import ToolResult


class Tool(Protocol):
    """A tool is one function or several that a model can call. The `kwargs` come from a row's `tools_kwargs`."""

    async def schemas(self) -> list[dict[str, Any]]:
        """Return the functions' schemas in OpenAI's form. This runs once, on an event loop that then ends."""

    async def create(self, **kwargs: Any) -> Any:
        """Return the state of a new episode."""

    async def execute(self, state: Any, name: str, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        """Run one call. The model is told of an exception, and the episode goes on."""

    async def release(self, state: Any, **kwargs: Any) -> float | None:
        """Free an episode's state, however the episode has ended. It may return a last reward."""

    async def close(self) -> None:
        """Free what the episodes have shared."""
