"""Finds the tool calls in a reply, in each of the spellings that chat templates use."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Schemas = Mapping[str, dict[str, Any]]  # by function

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_SPACE = re.compile(r"\s*")
_BARE = re.compile(r'\s*(?:<\|python_tag\|>)?\s*(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)")', re.S)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
_KEYED = re.compile(r"\s*([\w.-]+)(.*)", re.S)
_PAIR = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)
_decode = json.JSONDecoder().raw_decode


@dataclass
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it cannot be read, for the model


Parser = Callable[[str, Schemas], tuple[str, list[Call]]]  # gives the text before the calls, and those


def split_reasoning(reply: str) -> tuple[str, str]:
    """The template may have opened the reasoning, and the model may never have closed it."""
    reasoning, end, rest = reply.partition("</think>")
    return (reasoning + end, rest) if end or reply.lstrip().startswith("<think>") else ("", reply)


def hermes(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>"""
    calls, end = [], 0
    while (start := text.find(OPEN, end)) >= 0:
        call, end = _json_call(text, start + len(OPEN))  # whose strings may hold the tags
        if not call.fault and (rest := text[end:].lstrip()) and not rest.startswith(CLOSE):
            call = Call(fault=f"a call must end with {CLOSE} after one JSON object.")
        calls.append(call)
    return text.partition(OPEN)[0], calls


def bare_json(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Llama 3's: the whole reply is {"name": ..., "parameters": {...}}."""
    calls, rest = list[Call](), text
    while opening := _BARE.match(rest):
        call, end = _json_call(rest, opening.end())
        calls.append(call)
        rest = "" if call.fault else rest[end:].lstrip("; \n")
    return "" if calls else text, calls


def xml(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Qwen3-Coder's: <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"""
    return _tagged(text, schemas, _FUNCTION, _PARAMETER, "<function=NAME><parameter=KEY>VALUE</parameter></function>")


def keyed(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """GLM's: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"""
    return _tagged(text, schemas, _KEYED, _PAIR, "NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>")


PARSERS: tuple[Parser, ...] = (hermes, bare_json, xml, keyed)


def _json_call(text: str, start: int) -> tuple[Call, int]:
    try:
        found, end = _decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
        if isinstance(found, dict):
            arguments = found.get("arguments", found.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(found.get("name"), str) and isinstance(arguments, dict):
                return Call(found["name"], arguments), end
    except (ValueError, RecursionError) as error:
        return Call(fault=f"the call is not valid JSON ({getattr(error, 'msg', 'too large')})."), start
    return Call(fault="a call must be a JSON object with a name and an object of arguments."), end


def _tagged(
    text: str, schemas: Schemas, whole: re.Pattern[str], pair: re.Pattern[str], form: str
) -> tuple[str, list[Call]]:
    before, *blocks = text.split(OPEN)
    calls = []
    for block in blocks:
        if not (match := whole.fullmatch(block.partition(CLOSE)[0])) or pair.sub("", match[2]).strip():
            calls.append(Call(fault=f"a call must have the form {OPEN}{form}{CLOSE}."))
            continue
        known = (schemas.get(match[1], {}).get("function", {}).get("parameters") or {}).get("properties") or {}
        calls.append(Call(match[1], {key: _typed(value, known.get(key)) for key, value in pair.findall(match[2])}))
    return before, calls


def _typed(text: str, schema: Any) -> Any:
    """These spellings do not quote strings, so only the schema tells "7" from 7."""
    choices = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())] if isinstance(schema, dict) else []
    types = str([choice.get("type") for choice in choices if isinstance(choice, dict)])
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    for read in (json.loads, lambda text: json.loads(json.dumps(ast.literal_eval(text.strip())))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text
