"""Writes tool schemas, calls and results in the format of a model's chat template, and parses its calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from rlcore.episodes import Call, Message
from rlcore.errors import UsageError
from rlcore.model.chat.arguments import typed_arguments
from rlcore.model.chat.calls import CLOSE, OPEN, Schemas, hermes
from rlcore.model.chat.template import Template, joined
from rlcore.model.chat.tool_probe import ToolProbe, result_message
from rlcore.replies import is_reasoning, later_reasoning, leading_reasoning

Choice = Literal["auto", "hermes"]

_INSTRUCTIONS = """You can use these tools:
<tools>
{}
</tools>
"""
_HERMES_INSTRUCTIONS = """To use one, write its name and its arguments as JSON between tags, and end your turn:
<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>
Its result then comes between <tool_response> tags."""
_OWN_INSTRUCTIONS = "To use one, write a call in this form, and end your turn:\n"
_SAFE_NAME = re.compile(r"[\w.-]{1,128}")

# For a message that the model wrote, this returns the message to render and its calls.
Sampled = Callable[[Message], tuple[Message, list[Call]] | None]


class ToolFormat:
    """The format of a model's tool calls.

    This is the template's own format if rlcore can parse the calls that it writes. Otherwise it is the Hermes format,
    which a system prompt explains. Supervised rows and agents share it, so a model is trained on the format in which it
    will be asked.
    """

    def __init__(self, template: Template, choice: Choice = "auto") -> None:
        self.probe = probe = ToolProbe(template)
        own = probe.parser if choice == "auto" else None
        self.is_own = own is not None
        self.is_unreadable = choice == "auto" and not own and probe.lists_tools and probe.writes_calls
        self.end_token = probe.end_token if own else None  # This token ends a turn with calls.
        self._parser = own or hermes
        # Calls that cannot be read can still be written, which is all that supervised training needs.
        self._writes_calls = self.is_own or self.is_unreadable
        self._has_tool_role = self._writes_calls and probe.has_tool_role
        self._how_to_call = _OWN_INSTRUCTIONS + probe.example() if own else _HERMES_INSTRUCTIONS

    def require_readable(self) -> None:
        """Raise UsageError if the template writes calls in a form that no parser reads."""
        if self.is_unreadable:
            raise UsageError(
                "The model's chat template writes tool calls in a form that rlcore cannot parse: "
                f"{self.probe.sample!r:.200}. Set agent.call_format=hermes to ask the model for Hermes-style calls, "
                "or change data.chat_template."
            )

    def frame(self, messages: list[Message], schemas: list[dict[str, Any]]) -> tuple[list[Message], Any]:
        """Return the messages and tools to render. If the template cannot list tools, the system prompt does."""
        if not schemas:
            return messages, None
        if self._writes_calls and self.probe.lists_tools:
            return messages, schemas
        text = _INSTRUCTIONS.format("\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas))
        text += self._how_to_call
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": joined([first["content"], "\n\n", text])}, *rest], None
        if self.probe.has_system:
            return [{"role": "system", "content": text}, *messages], None
        return [first | {"content": joined([text, "\n\n", first["content"]])}, *rest], None

    def parse(self, text: str, schemas: Schemas, first_number: int = 0) -> tuple[str, list[Call]]:
        """Return the text before the calls, and the calls with typed arguments and ids.

        `text` is the reply after its leading reasoning.
        """
        rest = text
        before, calls = self._parser(rest, schemas)
        while calls and rest.startswith(before) and is_reasoning(before):  # The model has begun to reason again.
            rest = leading_reasoning(rest[later_reasoning(before) :], "")[1]
            before, calls = self._parser(rest, schemas)
        if not calls:
            return text, []
        completed = [self._completed(call, schemas, number) for number, call in enumerate(calls, first_number)]
        return text.removesuffix(rest) + before, completed

    def results(self, calls: Sequence[Call], contents: Sequence[Any]) -> list[Message]:
        """Return the messages that give the model the results of the calls."""
        if self._has_tool_role:
            pairs = zip(calls, contents, strict=True)
            return [result_message(replace(call, name=shown_name(call)), content) for call, content in pairs]
        pieces = [piece for each in contents for piece in ("\n", "<tool_response>\n", each, "\n</tool_response>")]
        return [{"role": "user", "content": joined(pieces[1:])}]

    def translate(self, messages: Sequence[Message], sampled: Sampled = lambda message: None) -> list[Message]:
        """Convert an OpenAI-style history for the template. `sampled` recognises the messages that the model wrote."""
        translated: list[Message] = []
        waiting: list[tuple[Any, Call]] = []  # These are the latest calls, each with its id in `messages`.
        count = 0
        for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                translated += self._matched(list(group), waiting)
                continue
            for message in group:
                given = message.get("tool_calls") or []
                if known := sampled(message):
                    shown, calls = known
                    translated.append(shown)
                else:
                    calls = [self._given_call(each, number) for number, each in enumerate(given, count)]
                    translated.append(self.with_calls(message, calls) if calls else message)
                waiting = [(each.get("id"), call) for each, call in zip(given, calls, strict=False)]
                count += len(given)
        return translated

    def _completed(self, call: Call, schemas: Schemas, number: int) -> Call:
        """Give the call typed arguments and an id."""
        parameters = schemas.get(call.name, {}).get("function", {}).get("parameters")
        id = self.probe.call_id(replace(call, name=shown_name(call)), number)
        try:
            return replace(call, arguments=typed_arguments(call.arguments, parameters), id=id)
        except RecursionError:
            return Call(call.name, fault="the call's arguments are nested too deeply.", id=id)

    def _given_call(self, given: dict[str, Any], number: int) -> Call:
        function = given.get("function", given)
        arguments: Any = function.get("arguments") or {}
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        call = Call(function["name"], arguments, id=str(given.get("id") or ""))
        return call if call.id and self.probe.takes_any_id else replace(call, id=self.probe.call_id(call, number))

    def with_calls(self, message: Message, calls: list[Call]) -> Message:
        """Return the message with these calls, in the form that the template takes."""
        if not self._writes_calls:
            return _with_calls_as_text(message)
        return message | {"content": message.get("content") or "", "tool_calls": list(map(self.probe.tool_call, calls))}

    def _matched(self, results: list[Message], waiting: list[tuple[Any, Call]]) -> list[Message]:
        """Return the results in the order of their calls, since most templates show no ids.

        Results whose ids are unknown keep their order.
        """
        ids = [id for id, _ in waiting]
        places = [ids.index(id) if (id := each.get("tool_call_id")) in ids else None for each in results]
        order = list(range(len(results))) if None in places or len(set(places)) < len(places) else places
        calls = []
        contents = []
        for place, result in sorted(zip(order, results, strict=True), key=lambda pair: pair[0] or 0):
            unasked = Call(result.get("name") or "", id=result.get("tool_call_id") or "")
            calls.append(waiting[place][1] if place is not None and place < len(waiting) else unasked)
            contents.append(result["content"])
        return self.results(calls, contents)


def shown_name(call: Call) -> str:
    """Return a call's name, or "unknown" if it is empty or could hold a special token, which a template would copy."""
    return call.name if _SAFE_NAME.fullmatch(call.name) else "unknown"


def _with_calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    pieces = [message["content"]] if message.get("content") else []
    for function in (call.get("function", call) for call in message["tool_calls"]):
        arguments = function.get("arguments") or {}
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        text = f'{OPEN}\n{{"name": {json.dumps(function["name"])}, "arguments": {arguments}}}\n{CLOSE}'
        pieces.append(f"\n{text}" if pieces and not str(pieces[-1]).endswith("\n") else text)
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": joined(pieces)}
