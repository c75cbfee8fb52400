"""Parses the tool calls in an agent's reply, and hands that reply back to the chat template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlcore import Conversation, Policy
from rlcore.episodes import Call, Message
from rlcore.model import Choice, Reading, Schemas, Template, ToolFormat, shown_name


@dataclass
class Turn:
    """Holds one sampled reply, both parsed and as the chat template should get it."""

    reading: Reading
    message: Message  # The chat template renders this.

    @property
    def calls(self) -> list[Call]:
        """The reply's tool calls, including malformed ones."""
        return self.reading.reply.calls


class CallFormat(ToolFormat):
    """Gives a reply back to the template as the sampled text, so that the model also sees a malformed call.

    If the template would render that differently from a message with `tool_calls`, it gets such a message.
    Either way the Conversation keeps the sampled tokens, and takes only what follows them from the template.
    """

    def __init__(self, template: Template, choice: Choice) -> None:
        super().__init__(template, choice)
        self._is_structured = self.is_own and not self.probe.takes_sampled_text
        self._end_id = template.tokenizer.convert_tokens_to_ids(self.end_token) if self.end_token else None

    def frame(self, messages: list[Message], schemas: list[dict[str, Any]]) -> tuple[list[Message], Any]:
        """Return the messages and tools to render. Refuse tools if the template's calls cannot be parsed."""
        if schemas:
            self.require_readable()
        return super().frame(messages, schemas)

    def stop_after_calls(self, policy: Policy) -> None:
        """Add the token that ends a turn with calls to the stop tokens. Call this before a Conversation begins."""
        if self._end_id is not None and self._end_id not in (ids := policy.sampling.stop_token_ids):
            policy.sampling = replace(policy.sampling, stop_token_ids=(*ids, self._end_id))

    def read(self, chat: Conversation, start: int, schemas: Schemas, earlier_calls: int) -> Turn:
        """Parse the chat's latest reply, which was sampled from position `start` on.

        A call does not count if it is inside the reasoning, or in a reply that was cut off.
        """
        assert chat.policy.chat
        text = chat.messages[-1]["content"]
        may_call = schemas and chat.finish_reason == "stop"
        parse = (lambda rest: self.parse(rest, schemas, earlier_calls)) if may_call else None
        reading = chat.policy.chat.reader.read(text, chat.trajectory.token_ids[:start], parse)
        message: Message = {"role": "assistant", "content": text}
        if self._is_structured:
            message = self._structured(reading)
            # The Conversation escapes only the content, but an end token that is spelled in an argument is text too.
            fields = {key: value for key, value in message.items() if key != "content"}
            message |= json.loads(chat.policy.chat.escaped_text(json.dumps(fields, ensure_ascii=False)))
        return Turn(reading, message)

    def _structured(self, reading: Reading) -> Message:
        reply = reading.reply
        message: Message = {"role": "assistant", "content": reading.sampled_preamble}
        if key := self.probe.reasoning_key:
            message["content"] = reply.answer.strip()
            if reply.reasoning:
                message[key] = reply.reasoning
        if not reply.calls:
            return message
        if not self.probe.takes_text_with_calls:
            message["content"] = ""
        return self.with_calls(message, [replace(call, name=shown_name(call)) for call in reply.calls])


def add_after(chat: Conversation, turn: Turn, messages: Sequence[Message]) -> bool:
    """Add messages as `Conversation.add` does. The template gets the turn's message, and the episode keeps its text."""
    index = len(chat.messages) - 1
    sampled = chat.messages[index]
    chat.messages[index] = turn.message
    try:
        return chat.add(*messages)
    finally:
        chat.messages[index] = sampled
