"""Learns how a chat template handles tools, by rendering a made-up exchange with it."""

import json
import re
from os.path import commonprefix
from typing import Any

from rlcore.episodes import Call, Message
from rlcore.model.chat.arguments import typed_arguments
from rlcore.model.chat.calls import PARSERS, Parser, harmony, response_parser
from rlcore.model.chat.template import QUESTION, REASONING_KEYS, THOUGHT, USER, Template
from rlcore.replies import leading_reasoning

_TEXT = "probe_text"
_RESULT = "probe_result"
_LAST = "probe_last"  # This ends the last argument of each call.

# A parser that strips strings, takes "1.10" for a number or knows no hyphen in a name misreads these.
_ARGUMENTS = {"code": "1.10", "count": 3, "flags": {"a": [True]}, "text": f' a "b"\n{_LAST}'}
_CALLS = [Call("probe-first", _ARGUMENTS), Call("probe_second", {"text": _LAST})]
_TYPES = {"code": "string", "count": "integer", "flags": "object", "text": "string"}
_PROPERTIES = {key: {"type": kind, "description": "Any."} for key, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_SCHEMAS = {
    call.name: {"type": "function", "function": {"name": call.name, "description": "Any.", "parameters": _PARAMETERS}}
    for call in _CALLS
}
_KIMI_ID = re.compile(r"[\w.-]+:\d+")
_PLAIN_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other


class ToolProbe:
    """What the template does with tools, calls and results. `parser` is None if no parser reads its calls back."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._tokenizer = template.tokenizer
        self._prompt = self._render([USER], add_generation_prompt=True)
        self.lists_tools = _CALLS[0].name in self._prompt
        self.has_system = "probe_rule" in self._render([{"role": "system", "content": "probe_rule"}, USER], tools=None)

        self._names_in_ids = False
        self.arguments_as_text = False
        self.arguments_as_text = not self._turn(_CALLS[:1])  # Most templates take an object, and some JSON text.
        self.writes_calls = _LAST in self._turn(_CALLS[:1])
        self._names_in_ids = _CALLS[0].name not in self._turn(_CALLS[:1])
        self._calls = _CALLS if self._turn(_CALLS).count(_LAST) == 2 else _CALLS[:1]

        freely_named = self._calling(_CALLS[:1])
        freely_named["tool_calls"][0]["id"] = "call_1"
        self.takes_any_id = not self._names_in_ids and bool(self._render([USER, freely_named]))

        keys = [key for key in REASONING_KEYS if THOUGHT in self._turn(self._calls, **{key: THOUGHT})]
        self.reasoning_key = keys[0] if keys else None
        self._thinking = {keys[0]: THOUGHT} if keys else {}
        self.end_token = self._end_token()
        self.sample = leading_reasoning(self._context_and_reply(self._calls)[1], None)[1]
        self.parser = self._parser() if self.writes_calls else None

        self.has_tool_role = _RESULT in self._answered(self._calls)
        # gpt-oss's template refuses text beside reasoning, and Gemma 4's ends the model's turn with it.
        answered = self._answered(self._calls, content=_TEXT, **self._thinking)
        self.takes_text_with_calls = bool(answered) and _TEXT not in answered.partition(_RESULT)[2]
        self.takes_sampled_text = not self.has_tool_role or self._takes_sampled_text()

    def call_id(self, call: Call, number: int) -> str:
        """Return the call's own id if it has the form that the template needs, and otherwise make one that has."""
        if self._names_in_ids:
            return call.id if _KIMI_ID.fullmatch(call.id) else f"functions.{call.name}:{number}"
        return call.id if _PLAIN_ID.fullmatch(call.id) else f"call{number:05}"

    def tool_call(self, call: Call) -> dict[str, Any]:
        """Return the call as an item of a message's `tool_calls`."""
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def example(self) -> str:
        """Return a sample call as the template writes it, for use in a system prompt."""
        assert self.parser
        reply = self._context_and_reply([Call("tool_name", {"parameter": "value"})])[1]
        return reply.removeprefix(self.parser(reply, {})[0])

    def _parser(self) -> Parser | None:
        template = getattr(self._tokenizer, "response_template", None)
        own = [response_parser(template)] if template else []
        # gpt-oss also writes headers that its template does not, so no probe can vouch for another parser of those.
        return next(filter(self._reads_back, (harmony, *own, *PARSERS)), None)

    def _reads_back(self, parser: Parser) -> bool:
        """Return whether the parser finds the calls that the template wrote, and none inside the reasoning."""
        context, reply = self._context_and_reply(self._calls, **self._thinking)
        for text, before in ((self.sample, ""), (reply.replace(THOUGHT, self.sample), context)):
            found = parser(leading_reasoning(text, before or None)[1], _SCHEMAS)[1]
            if len(found) != len(self._calls):
                return False
            for sent, call in zip(self._numbered(self._calls), found, strict=True):
                arguments = typed_arguments(call.arguments, _PARAMETERS)
                if (call.name, arguments) != (sent.name, sent.arguments) or (sent.id in text and call.id != sent.id):
                    return False
        return True

    def _end_token(self) -> str | None:
        """Return the special token that ends a turn with calls. Some templates write it only once a result follows."""
        turn = self._turn(self._calls)
        after = self._answered(self._calls).partition(_RESULT)[0].rpartition(_LAST)[2]
        shared = len(commonprefix([turn.rpartition(_LAST)[2], after]).rstrip())  # noqa: RUF071
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        single = self._turn(_CALLS[:1])
        # A token that comes once for each call closes only that call.
        found = [
            (after.find(token), token)
            for token in special
            if token in after and turn.count(token) == single.count(token)
        ]
        return min(((at, token) for at, token in found if at + len(token) >= shared), default=(0, None))[1]

    def _takes_sampled_text(self) -> bool:
        """Return whether a reply's raw text, given as content, renders like the same message with `tool_calls`."""
        may_think = self._context_and_reply(self._calls, **self._thinking)[0] == self._prompt
        fields = self._thinking if may_think else {}
        as_text = {"role": "assistant", "content": self._context_and_reply(self._calls, **fields)[1]}
        renderings = [
            self._render([USER, *[reply, *self._results(self._calls)] * 2], add_generation_prompt=True)
            for reply in (as_text, self._calling(self._calls, **fields))
        ]
        return renderings[0] == renderings[1]

    def _context_and_reply(self, calls: list[Call], **fields: Any) -> tuple[str, str]:
        """Split the rendering where it departs from the prompt. The reply lacks the token that ends the turn."""
        text = self._render([USER, self._calling(calls, **fields)])
        context = commonprefix([text, self._prompt])  # noqa: RUF071
        if context != self._prompt:
            context = re.sub(r"<[^<>]*$", "", context)  # Two markers may begin alike.
        reply = text[len(context) :].rstrip()
        for token in filter(None, (self._tokenizer.eos_token, self.end_token)):
            reply = reply.removesuffix(token)
        return context, reply

    def _turn(self, calls: list[Call], **fields: Any) -> str:
        return self._render([USER, self._calling(calls, **fields)]).rpartition(QUESTION)[2]

    def _answered(self, calls: list[Call], **fields: Any) -> str:
        return self._render([USER, self._calling(calls, **fields), *self._results(calls)], add_generation_prompt=True)

    def _numbered(self, calls: list[Call]) -> list[Call]:
        return [Call(call.name, call.arguments, id=self.call_id(call, index)) for index, call in enumerate(calls)]

    def _calling(self, calls: list[Call], **fields: Any) -> Message:
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": list(map(self.tool_call, self._numbered(calls))),
            **fields,
        }

    def _results(self, calls: list[Call]) -> list[Message]:
        return [result_message(call, _RESULT) for call in self._numbered(calls)]

    def _render(self, messages: list[Any], **options: Any) -> str:
        """Render the messages, or return an empty string if the template refuses them.

        Passing tools also selects a separate `tool_use` template, such as Hermes has.
        """
        return self._template.trial(messages, **{"tools": list(_SCHEMAS.values())} | options)


def result_message(call: Call, content: Any) -> Message:
    """Return the tool message that answers a call with `content`."""
    return {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": content}
