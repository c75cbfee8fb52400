"""Holds the options and methods that the multi-turn agents share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlcore.agents import History
from rlcore.config import Config, Count
from rlcore.contracts import AgentCapability
from rlcore.episodes import Message, ToolResult
from rlcore.model import Choice, Model, Template
from rlcore_algos.agents.call_format import CallFormat


@dataclass(kw_only=True)
class Chatting:
    """Gives an agent the options of a multi-turn chat."""

    # One reply may have this many tokens. rollout.max_new_tokens limits all of an episode's replies together.
    max_tokens_per_turn: Count | None = None
    history: History = "template"  # "template" lets the chat template rewrite earlier turns. "append" keeps them.

    supports = frozenset({AgentCapability.LIFECYCLE, AgentCapability.FRAMING})

    def frame(self, row: dict[str, Any], messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """Return the messages and tools unchanged. Having this method makes a plain prompt into a chat."""
        return messages, tools


@dataclass(kw_only=True)
class Calling(Chatting):
    """Gives an agent the format in which its model writes tool calls."""

    call_format: Choice = "auto"  # "auto" uses the chat template's format for tool calls, and "hermes" overrides it.

    def prepare(self, config: Config, model: Model) -> None:
        """Keep the tokenizer and the template's options, from which the call format is built on first use."""
        self._tokenizer = model.tokenizer
        self._template_options = config.data.chat_template_kwargs

    @cached_property
    def _format(self) -> CallFormat:
        """Build the format lazily, because the tokenizer does not have data.chat_template yet in `prepare`."""
        return CallFormat(Template(self._tokenizer, self._template_options), self.call_format)


def content_of(result: ToolResult) -> Any:
    """Return a tool's result as a message's content: plain text, or a list of parts if it has images."""
    if not result.images:
        return result.text
    return [*({"type": "image", "image": image} for image in result.images), {"type": "text", "text": result.text}]
