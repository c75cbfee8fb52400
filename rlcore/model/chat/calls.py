"""Finds the tool calls in a reply, in each of the formats that chat templates use."""

# ruff: noqa: RUF001  DeepSeek's markers have full-width bars.

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_parsing import parse_response

from rlcore.episodes import Call
from rlcore.model.chat.arguments import Unquoted
from rlcore.replies import is_in_prose, is_quoted

Schemas = Mapping[str, dict[str, Any]]  # The key is a function's name.

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

Parser = Callable[[str, Schemas], tuple[str, list[Call]]]  # It returns the text before the calls, and the calls.
_Reader = Callable[[str, int], tuple[Any, int]]  # It returns the value at a position, and the position after it.


def _match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    """Match the pattern at a position, after any white space."""
    return re.compile(rf"\s*(?:{pattern})", re.S).match(text, position)


def _json(text: str, position: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, len(text) - len(text[position:].lstrip()))


def _pairs(pattern: str, text: str, position: int) -> tuple[Any, int]:
    """Read arguments written as tags, each of which matches `pattern`. DeepSeek's tags also mark strings."""
    arguments: dict[str, Any] = {}
    while pair := _match(pattern, text, position):
        is_string = pair.groupdict().get("is_string")
        if is_string is None:
            arguments[pair["key"]] = Unquoted(pair["value"])
        else:
            arguments[pair["key"]] = pair["value"] if is_string == "true" else json.loads(pair["value"])
        position = pair.end()
    return arguments, position


_GEMMA_STRING = r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*"'
_GEMMA_WORD = re.compile(rf'{_GEMMA_STRING}|(?<=[{{,])\s*(?P<key>[^\s"<:,{{}}\[\]][^"<:,{{}}\[\]]*):|\bNone\b', re.S)


def _gemma_object(text: str, position: int) -> tuple[Any, int]:
    """Read Gemma's objects, which are JSON with bare keys and with unescaped strings between <|"|> tokens."""

    def as_json(word: re.Match[str]) -> str:
        if word["string"] is not None:
            return json.dumps(word["string"])
        if word["key"]:
            return json.dumps(word["key"].strip()) + ":"
        return "null" if word[0] == "None" else word[0]

    body = _match(rf"(?:{_GEMMA_STRING}|[^<])*+", text, position)
    assert body
    return json.loads(_GEMMA_WORD.sub(as_json, body[0])), body.end()


@dataclass(frozen=True)
class _Marked:
    """A format in which a call is a marker, a header, a body and a closing. All but the body are regular expressions.

    If the header has the group `name`, the body holds the arguments. Otherwise it holds the name too.
    """

    marker: str
    header: str
    body: _Reader
    closing: str
    form: str  # The model is shown this after a malformed call.
    is_list: bool = False  # The body is a list of calls.

    def __call__(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        marker = re.compile(self.marker)
        calls: list[Call] = []
        before = text
        position = 0
        while found := marker.search(text, position):
            position = found.end()
            # A call may hold backticks of its own, so Markdown code is looked for only before the first.
            if is_quoted(text, *found.span(), since=found.start() if calls else 0):
                continue
            more, end = self._read(text, found.end())
            if more[0].fault and not more[0].name and is_in_prose(text, *found.span()):
                continue
            if not calls:
                before = text[: found.start()]
            calls += more
            position = end  # The call's own strings may hold markers.
        return before, calls

    def _read(self, text: str, start: int) -> tuple[list[Call], int]:
        malformed = f"a call must have the form {self.form}."
        if not (header := _match(self.header, text, start)):
            return [Call(fault=malformed)], start
        name = header.groupdict().get("name") or ""
        id = header.groupdict().get("id") or ""
        try:
            value, end = self.body(text, header.end())
        except (ValueError, RecursionError) as error:
            return [Call(name, fault=_invalid_json(error), id=id)], header.end()
        if not _match(rf"{self.closing}|\Z", text, end):
            return [Call(name, fault=malformed, id=id)], end
        if name:
            return [_named_call(name, value, id)], end
        return [_call(each) for each in (value if self.is_list and value else [value])], end


_NAME = r"(?P<name>[^\s<>\[\]{}\"]+?)"

hermes = _Marked(OPEN, "", _json, CLOSE, f'{OPEN}{{"name": NAME, "arguments": {{...}}}}{CLOSE}')
_qwen_coder = _Marked(
    OPEN,
    r"<function=(?P<name>[^>\n]+)>",
    partial(_pairs, r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    rf"</function>\s*(?:{CLOSE}|{OPEN}|\Z)",
    f"{OPEN}<function=NAME><parameter=KEY>VALUE</parameter></function>{CLOSE}",
)
_glm = _Marked(
    OPEN,
    r"(?P<name>[\w.-]+)",
    partial(_pairs, r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    f"{CLOSE}|{OPEN}",
    f"{OPEN}NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>{CLOSE}",
)
_gemma = _Marked(
    r"<\|tool_call>",
    rf"call:{_NAME}\s*(?=\{{)",
    _gemma_object,
    r"<tool_call\|>",
    '<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:VALUE}<tool_call|>',
)
kimi = _Marked(
    r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>",
    rf"(?P<id>(?:functions\.)?{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>",
    _json,
    r"<\|tool_call_end\|>",
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>{...}<|tool_call_end|>",
)
_mistral = _Marked(
    r"\[TOOL_CALLS\]",
    rf"{_NAME}\s*(?:\[CALL_ID\]\s*(?P<id>\w+)\s*)?\[ARGS\]",
    _json,
    "",
    "[TOOL_CALLS]NAME[ARGS]{...}",
)
_mistral_list = _Marked(
    r"\[TOOL_CALLS\]", r"(?=\[)", _json, "", '[TOOL_CALLS][{"name": NAME, "arguments": {...}}]', is_list=True
)

_DEEPSEEK_CALL = r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
_deepseek_v3 = _Marked(
    _DEEPSEEK_CALL,
    rf"function<｜tool▁sep｜>{_NAME}\s*```json",
    _json,
    r"```\s*<｜tool▁call▁end｜>",
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n{...}\n```<｜tool▁call▁end｜>",
)
_deepseek_v3_1 = _Marked(
    _DEEPSEEK_CALL,
    rf"{_NAME}\s*<｜tool▁sep｜>",
    _json,
    "<｜tool▁call▁end｜>",
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>",
)
_deepseek_dsml = _Marked(
    r"(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke",
    rf'name="{_NAME}">',
    partial(
        _pairs,
        r'<｜DSML｜ ?parameter name="(?P<key>[^"]*)" string="(?P<is_string>true|false)">'
        r"(?P<value>.*?)</｜DSML｜ ?parameter>",
    ),
    "</｜DSML｜ ?invoke>",
    "that the system prompt shows: an invoke tag, with a parameter tag for each argument",
)


def harmony(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Parse gpt-oss's format, in which a reply is a series of messages and a call has a recipient (to=functions.NAME).

    The template writes the recipient before the channel. The models also write it after the channel.
    """
    start = 0
    while header := _match(r"(.*?)<\|message\|>", text, start):
        if recipient := re.search(rf"\bto=(?:functions\.)?{_NAME}(?=[\s<]|\Z)", header[1]):
            name = recipient["name"]
            try:
                call = _named_call(name, json.loads(text[header.end() :]))
            except (ValueError, RecursionError) as error:
                call = Call(name, fault=_invalid_json(error))
            return text[:start], [call]
        if not (message := _match(r".*?<\|end\|>", text, header.end())):
            break
        start = message.end()
    return text, []


_LLAMA_TAGS = r"(?:[;\s]|<\|python_(?:tag|start|end)\|>)*+"
_LLAMA_JSON = r'(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)")'


def _llama(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Parse Llama's format: {"name": ..., "parameters": {...}} for each call, or a list such as [add(a=1, b=2)].

    Llama 4's template writes any text first, between <|python_start|> and <|python_end|>.
    """
    if listed := _python_calls(text.strip().removeprefix("<|python_start|>").removesuffix("<|python_end|>"), schemas):
        return "", listed
    preamble = _match(rf"<\|python_start\|>(?!\s*{_LLAMA_JSON})(.*?)<\|python_end\|>", text, 0)
    end = preamble.end() if preamble else 0
    calls = []
    while opening := _match(_LLAMA_TAGS + _LLAMA_JSON, text, end):
        try:
            value, end = _json(text, opening.end())
        except (ValueError, RecursionError) as error:
            calls.append(Call(fault=_invalid_json(error)))
            break
        calls.append(_call(value))
    if not calls:
        return text, []
    return preamble[1] if preamble else "", calls


def _python_calls(text: str, schemas: Schemas) -> list[Call]:
    """Parse a Python list of calls. It must begin with a call of a known tool, since an answer may be a list too."""
    if not (first := _match(r"\[\s*([\w.]+)\(", text, 0)) or first[1] not in schemas:
        return []
    with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
        nodes = ast.parse(text.strip(), mode="eval").body.elts  # type: ignore[attr-defined]
        if not any(node.args or any(each.arg is None for each in node.keywords) for node in nodes):
            arguments = [{each.arg: _python_value(each.value) for each in node.keywords} for node in nodes]
            return [Call(ast.unparse(node.func), each) for node, each in zip(nodes, arguments, strict=True)]
    return [Call(first[1], fault="calls must have the form [NAME(KEY=VALUE, ...), ...], with literal values.")]


def _python_value(node: ast.expr) -> Any:
    """Return a literal as JSON would hold it. Models also write true, false and null."""
    with suppress(ValueError):
        return json.loads(json.dumps(ast.literal_eval(node)))
    if isinstance(node, ast.List):
        return [_python_value(each) for each in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(ast.literal_eval(key or "")): _python_value(value) for key, value in pairs}
    return json.loads(ast.unparse(node))


def response_parser(response_template: dict[str, Any]) -> Parser:
    """Return a parser that uses transformers' own parsing, for a tokenizer that has a `response_template`."""
    has_tags = "xml-inline" in json.dumps(response_template, default=str)

    def parse(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        try:  # `tools` is not passed, since transformers' casts follow neither $ref nor nested schemas.
            message = parse_response(text, response_template, prefix="")
            calls = [_call({**each, **each.get("function", {})}) for each in message.get("tool_calls") or ()]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            return "", [Call(fault=f"the call cannot be read ({str(error).partition(chr(10))[0]:.200}).")]
        if has_tags:
            for call in calls:
                call.arguments = {k: Unquoted(v) if isinstance(v, str) else v for k, v in call.arguments.items()}
        return message.get("content") or "", calls

    return parse


PARSERS: tuple[Parser, ...] = (
    hermes,
    _llama,
    _qwen_coder,
    _glm,
    _gemma,
    kimi,
    _mistral,
    _mistral_list,
    _deepseek_v3,
    _deepseek_v3_1,
    _deepseek_dsml,
)


def _call(found: Any) -> Call:
    """Make a Call from a JSON object that holds both the name and the arguments."""
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return Call(fault="a call must be a JSON object with a name and an object of arguments.")
    return _named_call(found["name"], found.get("arguments", found.get("parameters", {})), str(found.get("id") or ""))


def _named_call(name: str, arguments: Any, id: str = "") -> Call:
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return Call(name, fault=_invalid_json(error), id=id)
    if not isinstance(arguments, dict):
        return Call(name, fault="a call's arguments must be a JSON object.", id=id)
    return Call(name, arguments, id=id)


def _invalid_json(error: Exception) -> str:
    return f"the call is not valid JSON ({getattr(error, 'msg', 'too large')})."
