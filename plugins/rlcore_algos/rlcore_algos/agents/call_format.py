"""How a model is told of tools, calls them and hears back, in the way of its chat template."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from rlcore import Conversation, Policy, UsageError
from rlcore.episodes import Message
from rlcore_algos.agents.arguments import typed_arguments
from rlcore_algos.agents.calls import CLOSE, OPEN, Call, Schemas, hermes
from rlcore_algos.agents.reasoning import readable, split_reasoning, unclosed_reasoning
from rlcore_algos.agents.template_probe import TemplateProbe, result_message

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
_CONTEXT_TOKENS = 16  # enough to hold the marker with which a template opens the reasoning


@dataclass
class Reply:
    calls: list[Call]
    text: str  # all of it, for a client or a reward
    preamble: str  # the part of that before the calls
    message: Message  # for the template


class CallFormat:
    """The template's own, if it writes calls. Otherwise Hermes', which a system prompt explains.

    A reply goes back to the template as the text that was sampled, so that a malformed call stays in sight too.
    If the template would render that differently from a message with `tool_calls`, it gets such a message.
    Either way the Conversation keeps the sampled tokens, and takes only what follows them from the template.
    """

    def __init__(self, tokenizer: Any, options: dict[str, Any], choice: Choice) -> None:
        self._probe = probe = TemplateProbe(tokenizer, options)
        own = probe.parser if choice == "auto" else None
        self._parser = own or hermes
        self._is_own = own is not None
        self._is_unreadable = choice == "auto" and not own and probe.lists_tools and probe.writes_calls
        self._has_tool_role = self._is_own and probe.has_tool_role
        self._is_structured = self._is_own and not probe.takes_sampled_text
        self._how_to_call = _OWN_INSTRUCTIONS + probe.example() if own else _HERMES_INSTRUCTIONS
        self._end_id = tokenizer.convert_tokens_to_ids(probe.end_token) if own and probe.end_token else None

    def frame(self, messages: list[Message], schemas: list[dict[str, Any]]) -> tuple[list[Message], Any]:
        """The messages and the tools for the template."""
        if not schemas:
            return messages, None
        if self._is_unreadable:
            raise UsageError(
                "The model's chat template writes tool calls in a form that rlcore cannot parse: "
                f"{self._probe.sample!r:.200}. Set agent.call_format=hermes to ask the model for Hermes-style calls, "
                "or change data.chat_template."
            )
        if self._is_own and self._probe.lists_tools:
            return messages, schemas
        text = _INSTRUCTIONS.format("\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas))
        text += self._how_to_call
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": joined([first["content"], "\n\n", text])}, *rest], None
        if self._probe.has_system:
            return [{"role": "system", "content": text}, *messages], None
        return [first | {"content": joined([text, "\n\n", first["content"]])}, *rest], None

    def stop_after_calls(self, policy: Policy) -> None:
        """A model's end tokens may lack the one that ends a turn with calls. Call it before a Conversation begins."""
        if self._end_id is not None and self._end_id not in (ids := policy.sampling.stop_token_ids):
            policy.sampling = replace(policy.sampling, stop_token_ids=(*ids, self._end_id))

    def read(self, chat: Conversation, start: int, schemas: Schemas, earlier_calls: int) -> Reply:
        """The chat's latest reply, which was sampled from the position `start` on.

        A call inside the reasoning is no call, and nor is one in a reply that was cut off.
        """
        text = chat.messages[-1]["content"]
        context = chat.policy.tokenizer.decode(chat.trajectory.token_ids[:start][-_CONTEXT_TOKENS:].tolist())
        reasoning, rest = split_reasoning(text, context)
        before, calls = self._parse(rest, schemas) if schemas and chat.finish_reason == "stop" else (rest, [])
        calls = [self._completed(call, schemas, number) for number, call in enumerate(calls, earlier_calls)]
        assert chat.policy.chat
        clean = chat.policy.chat.without_special_tokens
        preamble = text.removesuffix(rest) + before
        message: Message = {"role": "assistant", "content": text}
        if self._is_structured:
            if key := self._probe.reasoning_key:
                message["content"] = clean(readable(before)).strip()
                message |= {key: reasoning} if reasoning else {}
            else:
                message["content"] = preamble
            if calls:
                message = self._with_calls(message, [replace(call, name=_shown_name(call)) for call in calls])
            # The Conversation escapes only the content, but an end token that is spelled in an argument is text too.
            fields = {key: value for key, value in message.items() if key != "content"}
            message |= json.loads(chat.policy.chat.escaped_text(json.dumps(fields, ensure_ascii=False)))
        return Reply(calls, clean(readable(text, context)), clean(readable(preamble, context)), message)

    def results(self, calls: Sequence[Call], contents: Sequence[Any]) -> list[Message]:
        """The messages that answer the calls."""
        if self._has_tool_role:
            pairs = zip(calls, contents, strict=True)
            return [result_message(replace(call, name=_shown_name(call)), content) for call, content in pairs]
        pieces = [piece for each in contents for piece in ("\n", "<tool_response>\n", each, "\n</tool_response>")]
        return [{"role": "user", "content": joined(pieces[1:])}]

    def translate(
        self, messages: Sequence[Message], sampled: Callable[[Message], Reply | None] = lambda message: None
    ) -> list[Message]:
        """A history in OpenAI's form, for the template. `sampled` gives the reply behind a message, if there is one."""
        translated: list[Message] = []
        waiting: list[tuple[Any, Call]] = []  # the latest calls, each with its id in `messages`
        count = 0
        for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                translated += self._matched(list(group), waiting)
                continue
            for message in group:
                given = message.get("tool_calls") or []
                if reply := sampled(message):
                    calls = reply.calls
                    translated.append(reply.message)
                else:
                    calls = [self._given_call(each, number) for number, each in enumerate(given, count)]
                    translated.append(self._with_calls(message, calls) if calls else message)
                waiting = [(each.get("id"), call) for each, call in zip(given, calls, strict=False)]
                count += len(given)
        return translated

    def _parse(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text before the calls, and those. A model may begin to reason again after some text."""
        rest = text
        before, calls = self._parser(rest, schemas)
        while calls and rest.startswith(before) and (start := unclosed_reasoning(before)) is not None:
            rest = split_reasoning(rest[start:])[1]
            before, calls = self._parser(rest, schemas)
        return (text.removesuffix(rest) + before, calls) if calls else (text, [])

    def _completed(self, call: Call, schemas: Schemas, number: int) -> Call:
        """With typed arguments and an id."""
        parameters = schemas.get(call.name, {}).get("function", {}).get("parameters")
        id = self._probe.call_id(replace(call, name=_shown_name(call)), number)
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
        return replace(call, id=self._probe.call_id(call, number))

    def _with_calls(self, message: Message, calls: list[Call]) -> Message:
        if not self._is_own:
            return _with_calls_as_text(message)
        content = message.get("content") if self._probe.takes_text_with_calls else ""
        return message | {"content": content or "", "tool_calls": list(map(self._probe.tool_call, calls))}

    def _matched(self, results: list[Message], waiting: list[tuple[Any, Call]]) -> list[Message]:
        """In the order of their calls, since most templates show no ids. Without known ids, they keep their order."""
        ids = [id for id, _ in waiting]
        places = [ids.index(id) if (id := each.get("tool_call_id")) in ids else None for each in results]
        order = list(range(len(results))) if None in places or len(set(places)) < len(places) else places
        calls, contents = [], []
        for place, result in sorted(zip(order, results, strict=True), key=lambda pair: pair[0] or 0):
            unasked = Call(result.get("name") or "", id=result.get("tool_call_id") or "")
            calls.append(waiting[place][1] if place is not None and place < len(waiting) else unasked)
            contents.append(result["content"])
        return self.results(calls, contents)


def add_after(chat: Conversation, reply: Reply, messages: Sequence[Message]) -> bool:
    """As Conversation.add. The template gets the reply's message, and the episode keeps the sampled text."""
    index = len(chat.messages) - 1
    sampled, chat.messages[index] = chat.messages[index], reply.message
    try:
        return chat.add(*messages)
    finally:
        chat.messages[index] = sampled


def _shown_name(call: Call) -> str:
    """Templates write a name as it is, so it must not be empty or hold a special token."""
    return call.name if _SAFE_NAME.fullmatch(call.name) else "unknown"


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
