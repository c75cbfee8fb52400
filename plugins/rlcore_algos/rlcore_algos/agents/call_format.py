"""How a model is told of tools, calls them and hears back, as probes of its chat template show."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

from rlcore import UsageError
from rlcore.episodes import Message
from rlcore_algos.agents.calls import CLOSE, OPEN, PARSERS, Call, Parser, Schemas, hermes, split_reasoning

Choice = Literal["auto", "hermes"]

_INSTRUCTIONS = """You can use these tools:
<tools>
{}
</tools>
To use one, write its name and its arguments as JSON between tags, and end your turn:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result then comes between <tool_response> tags."""

_CALL = Call("probe_function", {"text": "a b", "count": 3})
_PARAMETERS = {"text": {"type": "string", "description": "Any."}, "count": {"type": "integer", "description": "Any."}}
_FUNCTION = {"name": _CALL.name, "description": "Probes.", "parameters": {"type": "object", "properties": _PARAMETERS}}
_SCHEMA = {"type": "function", "function": _FUNCTION}
_USER = {"role": "user", "content": "probe_question"}
_TURN_END = re.compile(r"(\s*<\|\w+\|>|\s*</s>)+\s*$")


class CallFormat:
    """The template's own, if it lists tools and writes calls. Otherwise Hermes', which a system prompt explains.

    A reply goes back to the template as the text that was sampled, so that a malformed call stays in sight too.
    """

    def __init__(self, tokenizer: Any, options: dict[str, Any], choice: Choice) -> None:
        self._tokenizer, self._options, self._as_parts = tokenizer, options, False
        self._as_parts = _USER["content"] not in self._render([_USER])
        self._has_system = "probe_rule" in self._render([{"role": "system", "content": "probe_rule"}, _USER])
        own = self._own_parser() if choice == "auto" else None
        self._parser, self._is_own = own or hermes, own is not None
        result = {"role": "tool", "name": _CALL.name, "content": "probe_result"}
        exchange = [_USER, {"role": "assistant", "content": "A call."}, result]
        self._has_tool_role = self._is_own and "probe_result" in self._render(exchange, [_SCHEMA])

    def frame(self, messages: list[Message], schemas: list[dict[str, Any]]) -> tuple[list[Message], Any]:
        """The messages and the tools for the template."""
        if self._is_own or not schemas:
            return messages, schemas or None
        text = _INSTRUCTIONS.format("\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": joined([first["content"], "\n\n", text])}, *rest], None
        if self._has_system:
            return [{"role": "system", "content": text}, *messages], None
        return [first | {"content": joined([text, "\n\n", first["content"]])}, *rest], None

    def parse(self, reply: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text before the calls, and those. One that the model only thinks of is none."""
        reasoning, rest = split_reasoning(reply)
        text, calls = self._parser(rest, schemas)
        return reasoning + text, calls

    def translate(self, messages: Sequence[Message]) -> list[Message]:
        """Spells out the calls and the results that the template has no place for."""
        translated: list[Message] = []
        for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
            run = list(group)
            if is_result and not self._has_tool_role:
                pieces = [p for each in run for p in ("\n", "<tool_response>\n", each["content"], "\n</tool_response>")]
                translated.append({"role": "user", "content": joined(pieces[1:])})
            else:
                translated += run if self._is_own else map(_with_calls_as_text, run)
        return translated

    def _own_parser(self) -> Parser | None:
        if _CALL.name not in (before := self._render([_USER], [_SCHEMA], add_generation_prompt=True)):
            return None
        text = ""
        for arguments in (_CALL.arguments, json.dumps(_CALL.arguments)):
            call = {"id": "probe0001", "type": "function", "function": {"name": _CALL.name, "arguments": arguments}}
            text = text or self._render([_USER, {"role": "assistant", "content": "", "tool_calls": [call]}], [_SCHEMA])
        if text and text.count(_CALL.name) == before.count(_CALL.name):
            return None
        reply = text[len(before) :] if text.startswith(before) else text.rpartition(_USER["content"])[2]
        reply = split_reasoning(_TURN_END.sub("", reply))[1]
        for parser in PARSERS:
            if parser(reply, {_CALL.name: _SCHEMA})[1] == [_CALL]:
                return parser
        raise UsageError(
            f"The model's chat template writes tool calls in a form that rlcore cannot parse: {reply!r:.200}. "
            "Set agent.call_format=hermes to ask the model for Hermes-style calls, or change data.chat_template."
        )

    def _render(self, messages: list[Any], tools: Any = None, **options: Any) -> str:
        """Empty if the template refuses."""
        if self._as_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        with suppress(Exception):
            return self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **self._options | options)
        return ""


def joined(contents: Sequence[Any]) -> Any:
    """Of texts and lists of parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    return [part for each in contents for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _with_calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    pieces = [message["content"]] if message.get("content") else []
    for function in (call.get("function", call) for call in message["tool_calls"]):
        arguments = function.get("arguments") or {}
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        text = f'{OPEN}\n{{"name": {json.dumps(function["name"])}, "arguments": {arguments}}}\n{CLOSE}'
        pieces.append(f"\n{text}" if pieces else text)
    return {"role": message["role"], "content": joined(pieces)}
