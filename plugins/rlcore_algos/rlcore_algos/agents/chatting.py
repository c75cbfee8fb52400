"""What the agents of several turns have in common."""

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
    max_tokens_per_turn: Count | None = None  # rollout.max_new_tokens is for all turns together
    history: History = "template"  # whether earlier turns are rewritten as the template does

    supports = frozenset({AgentCapability.LIFECYCLE, AgentCapability.FRAMING})

    def frame(self, row: dict[str, Any], messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """Being there, it makes a chat of a plain prompt."""
        return messages, tools


@dataclass(kw_only=True)
class Calling(Chatting):
    call_format: Choice = "auto"  # hermes ignores the template's own

    def prepare(self, config: Config, model: Model) -> None:
        self._tokenizer, self._template_options = model.tokenizer, config.data.chat_template_kwargs

    @cached_property
    def _format(self) -> CallFormat:
        """Not in `prepare`, before which the tokenizer lacks data.chat_template."""
        return CallFormat(Template(self._tokenizer, self._template_options), self.call_format)


def content_of(result: ToolResult) -> Any:
    if not result.images:
        return result.text
    return [*({"type": "image", "image": image} for image in result.images), {"type": "text", "text": result.text}]
