"""Fits a conversation to the chat template, so that all that it holds reaches the model's context exactly once.

What a template does depends mostly on a conversation's shape: its roles, and which messages have reasoning or calls.
So each shape is tried once, with a unique mark in place of every text, and the marks in the rendering are counted.
A template may also react to the words themselves, so `require_kept` then looks for those in every row's rendering.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from rlcore.data.chat import Chat
from rlcore.data.message_keys import content_keys, refuse_unread_keys
from rlcore.data.messages import as_schema
from rlcore.data.repairs import (
    REPAIRS,
    Repair,
    said,
    with_reasoning_placed,
    with_results_from_user,
    with_tools_explained,
    with_tools_listed_once,
)
from rlcore.episodes import Message
from rlcore.model.chat.template import REASONING_KEYS

Options = dict[str, Any]  # These are the chat template's variables, including `tools`.
# A renderer gives each text that the model will see, with the number of messages that it must hold.
Renderer = Callable[[list[Message], Options], Iterable[tuple[str, int]]]

_MARK = re.compile(r"qz(text|note|call|tool|name)(\d+)x\d+zq")
_SUBJECTS = {
    "text": "the text of message {}",
    "note": "the text or the reasoning beside the calls of message {}",
    "call": "a tool call of message {}",
    "tool": "the schema of tool {}",
    "name": "the schema of tool {}",
}
_ESSENTIAL_KEYS = {"role", "content", "tool_calls", "reasoning_content", "weight"}
_SAMPLED_WORDS = 32  # This many words of a schema or of a call's arguments are looked for in the rendering.


class _Way(NamedTuple):
    """One combination of repairs to try."""

    explains_tools: bool
    wraps_schemas: bool
    repair: Repair
    moves_results: bool = False


class Fitter:
    """Finds, for each shape of conversation, the least repair with which the chat template renders all of it."""

    def __init__(self, chat: Chat, render: Renderer) -> None:
        self._chat = chat
        self._render = render
        self._ways: dict[Any, _Way] = {}  # The key is a conversation's shape.

    def fit(self, messages: list[Message], options: Options) -> tuple[list[Message], Options]:
        """Return the messages and options to render. Raise ValueError, with the cause, if no repair helps."""
        if ignored := set(self._chat.data.ignore_columns) - _ESSENTIAL_KEYS:
            messages = [{key: value for key, value in each.items() if key not in ignored} for each in messages]
        refuse_unread_keys(messages, self._chat.tokenizer.chat_template)
        messages = [with_reasoning_placed(message, self._chat.template) for message in messages]
        tools = options.get("tools") or ()
        if not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
            raise ValueError("its tools are names without schemas. Give the schemas, or set agent=tool")
        messages, listed = with_tools_listed_once(messages, tools)
        if tools and not listed:
            tools = ()
            options = options | {"tools": None}
        settings = repr([item for item in options.items() if item[0] != "tools"])
        shape = (tuple(map(_shape, messages)), tuple(map(_schema_shape, _schemas(tools))), settings)
        if shape not in self._ways:
            self._ways[shape] = self._first_way_that_works(messages, options)
        return self._apply(self._ways[shape], messages, options)

    def _first_way_that_works(self, messages: list[Message], options: Options) -> _Way:
        marked = [_marked(message, number) for number, message in enumerate(messages, 1)]
        schemas = [_marked_schema(tool, number) for number, tool in enumerate(_schemas(options.get("tools")), 1)]
        fault = ValueError()
        for way in self._ways_to_try(messages, schemas):
            try:
                fitted, fitted_options = self._apply(way, marked, options | {"tools": schemas or None})
                for text, count in self._render(fitted, fitted_options):
                    _require_each_once(text, repr([fitted[:count], fitted_options.get("tools")]))
                return way
            except ValueError as error:
                fault = error
        raise fault

    def _ways_to_try(self, messages: list[Message], schemas: list[Any]) -> Iterator[_Way]:
        has_calls = any(message.get("tool_calls") for message in messages)
        has_results = any(message["role"] == "tool" for message in messages)
        explaining = [False]
        if has_calls:
            explaining = [True]
        elif schemas or has_results:
            explaining = [False, True]
        wrapping = [False, True] if any("function" not in schema for schema in schemas) else [False]
        ways = [_Way(*choices) for choices in product(explaining, wrapping, REPAIRS)]
        yield from ways
        if has_results and not has_calls:  # The calls are text, as in Hermes-style rows.
            yield from (way._replace(moves_results=True) for way in ways)

    def _apply(self, way: _Way, messages: list[Message], options: Options) -> tuple[list[Message], Options]:
        tools = options.get("tools")
        if way.wraps_schemas:
            tools = list(map(as_schema, tools or ()))
        if way.moves_results:
            messages = with_results_from_user(messages)
        if way.explains_tools:
            messages, tools = with_tools_explained(messages, tools, self._chat.tool_format)
        return way.repair(messages), options | {"tools": tools}


def require_kept(text: str, messages: list[Message], tools: Any = None) -> None:
    """Raise ValueError if the rendered text lacks part of the messages or tools.

    Reasoning is not checked, since templates may drop that of earlier turns.
    """
    for message in messages:
        _require_message_kept(text, message)
    for tool in _schemas(tools):
        function = as_schema(tool)["function"]
        parameters = list((function.get("parameters") or {}).get("properties") or ())
        if word := _lost_word([function.get("name"), function.get("description"), parameters], text):
            raise ValueError(_lost(f"{word!r} from the schema of {function.get('name')}"))


def _require_message_kept(text: str, message: Message) -> None:
    content = said(message)[1]
    pieces = [content] if isinstance(content, str) else [part.get("text") or "" for part in content]
    for piece in pieces:
        if piece.strip() not in text and _lost_word(piece, text, every=True):
            raise ValueError(_lost(f"part of the {message['role']}'s message {piece!r:.60}"))
    for call in message.get("tool_calls") or ():
        if word := _lost_word([call["function"]["name"], call["function"]["arguments"]], text):
            raise ValueError(_lost(f"{word!r} from the call of {call['function']['name']}"))
    for key in content_keys(message):
        if _lost_word(message[key], text):
            raise ValueError(_lost(f"the key {key} of the {message['role']}'s message"))


def _lost_word(value: Any, text: str, every: bool = False) -> str | None:
    """Return a word of the value that the text lacks. Only words are compared, since templates may quote or escape."""
    words = [word for piece in _strings(value) for word in re.findall(r"[^\W_]+", piece)]
    if not every:
        words = words[:: len(words) // _SAMPLED_WORDS + 1]
    return next((word for word in dict.fromkeys(words) if word not in text), None)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value if not value.startswith("{") else re.sub(r"\\(?:u....|.)", " ", value)  # arguments as JSON text
    elif isinstance(value, Mapping):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _require_each_once(text: str, given: str) -> None:
    counts = Counter(mark[0] for mark in _MARK.finditer(text))
    for mark in _MARK.finditer(given):
        subject = _SUBJECTS[mark[1]].format(mark[2])
        if not counts[mark[0]]:
            raise ValueError(_lost(subject))
        if counts[mark[0]] > 1 and mark[1] != "name":  # Templates may list the names of tools again.
            raise ValueError(f"the chat template repeats {subject}. Set data.chat_template to one that does not")


def _lost(subject: str) -> str:
    return f"the chat template leaves out {subject}. Set data.chat_template to one that renders it"


def _schemas(tools: Any) -> list[Any]:
    """Return the tools that are schemas. transformers also takes Python functions, and makes their schemas itself."""
    return [tool for tool in tools or () if isinstance(tool, Mapping)]


def _shape(message: Message) -> tuple[Any, ...]:
    content = message["content"]
    kinds = bool(content) if isinstance(content, str) else tuple(part["type"] for part in content)
    if len(message) == 2 and message["role"] != "assistant":
        return message["role"], kinds
    calls = len(message.get("tool_calls") or ())
    return message["role"], kinds, bool(said(message)[0]), calls, message.get("weight")


def _schema_shape(tool: Mapping[str, Any]) -> tuple[bool, bool]:
    return "function" in tool, bool(as_schema(tool)["function"].get("description"))


def _marked(message: Message, number: int) -> Message:
    content = message["content"]
    kind = "note" if message.get("tool_calls") else "text"
    if isinstance(content, str):
        is_inline = "reasoning_content" not in message and said(message)[0]
        thought = "<think>\nthought\n</think>\n\n" if is_inline else ""
        marked: Any = thought + (f"qz{kind}{number}x0zq" if content else "")
    else:
        marked = [
            part | {"text": f"qz{kind}{number}x{index}zq"} if part["type"] == "text" else part
            for index, part in enumerate(content)
        ]
    changes = {"content": marked} | {key: "thought" for key in REASONING_KEYS if message.get(key)}
    if calls := message.get("tool_calls"):
        changes["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"key": f"qzcall{number}x{index}zq"}}}
            for index, call in enumerate(calls)
        ]
    return message | changes


def _marked_schema(tool: Mapping[str, Any], number: int) -> dict[str, Any]:
    has_description = as_schema(tool)["function"].get("description")
    mark = {"description": f"qztool{number}x0zq"} if has_description else {"name": f"qzname{number}x0zq"}
    return {**tool, "function": {**tool["function"], **mark}} if "function" in tool else {**tool, **mark}
