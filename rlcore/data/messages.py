"""Brings messages, calls and tool schemas into one form, whichever format a row has them in.

That form is OpenAI's, as transformers takes it. A content is text unless it holds an image or a video, a call's
arguments are an object, and reasoning is in `reasoning_content` or in <think> tags at the start of the content.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlcore.data.media import KINDS
from rlcore.episodes import Message

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response", "tool_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_CALLING_ROLES = ("function_call", "tool_call")  # whose text is the call, as in ShareGPT files
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")  # as fields, and the last two as parts
_TRAINING_FLAGS = ("weight", "loss", "train", "training")
_REPLACED = {"from", "value", "function_call", "tool_calls", "refusal", *_REASONING, *_TRAINING_FLAGS}


def as_messages(value: Any, column: str) -> list[Message]:
    """A copy of a list of messages, in the one form. ValueError if something in it would be lost."""
    value = decoded(value)
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise ValueError(f"{column} must be text or a list of messages, but is {value!r:.80}")
    return [_message(each, column) for each in value]


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role") or value.get("from"), str)


def row_tools(row: Mapping[str, Any]) -> list[Any] | None:
    """The row's `tools`, or its `functions`, which is OpenAI's older name for them."""
    tools = decoded(row.get("tools"))
    if not tools and _are_functions(row.get("functions")):
        return list(map(as_schema, decoded(row["functions"])))
    if not tools:
        return None
    if isinstance(tools, Mapping):
        tools = [tools]
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list of schemas, but is {tools!r:.80}")
    return [decoded(each) for each in tools]


def as_schema(tool: Any) -> Any:
    """As OpenAI's chat API has it: {"type": "function", "function": {"name": ...}}."""
    if not isinstance(tool, Mapping) or "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def decoded(value: Any) -> Any:
    """A list or an object that was stored as an array, or as text in JSON's or Python's notation."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value.tolist() if hasattr(value, "tolist") else value
    with suppress(ValueError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, RecursionError):
        return ast.literal_eval(value.strip())
    raise ValueError(f"{value!r:.60} is not valid JSON")


def _are_functions(value: Any) -> bool:
    """A column of that name may also hold something else, such as source code."""
    with suppress(ValueError):
        listed = decoded(value)
        return bool(listed) and isinstance(listed, list) and all(isinstance(f, Mapping) and "name" in f for f in listed)
    return False


def _message(given: Any, column: str) -> Message:
    if not is_message(given):
        raise ValueError(f"each message in {column} needs a role and a content, unlike {given!r:.80}")
    if len(given) == 2 and given.get("role") in _ROLES and isinstance(given.get("content"), str):
        return {"role": given["role"], "content": given["content"]}  # most messages, quickly
    fields = {key: value for key, value in given.items() if value is not None}
    spelled_role = fields.get("role") or fields["from"]
    spelling = spelled_role.strip().lower()
    role = _ROLE_OF.get(spelling, spelled_role)

    content = fields.get("content", fields.get("value", fields.get("refusal")))
    calls = decoded(fields.get("tool_calls")) or decoded(fields.get("function_call"))
    if spelling in _CALLING_ROLES and not calls:
        calls = decoded(content)
        content = None
    if content is None and not calls:
        raise ValueError(f"each message in {column} needs a role and a content, unlike {given!r:.80}")
    content, thoughts = _content(content, role, column)
    thoughts = [*dict.fromkeys(fields[key] for key in _REASONING if fields.get(key)), *thoughts]
    if (calls or thoughts) and role != "assistant":
        raise ValueError(f"a message in {column} has calls or reasoning, and its role is not assistant")
    if not all(isinstance(thought, str) for thought in thoughts):
        raise ValueError(f"the reasoning of a message in {column} is not text")

    message = {key: value for key, value in fields.items() if key not in _REPLACED}
    message |= {"role": role, "content": content}
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = [_call(each, column) for each in (calls if isinstance(calls, list) else [calls])]
    if role == "assistant" and not _is_trained(fields, column):
        message["weight"] = 0
    return message


def _content(content: Any, role: str, column: str) -> tuple[Any, list[str]]:
    """Also the reasoning among its parts."""
    content = content.tolist() if hasattr(content, "tolist") else content
    if content is None or isinstance(content, str):
        return content or "", []
    parts = content if isinstance(content, list) else [content]
    kinds = list(map(_kind, parts))
    if isinstance(content, int | float) or (role == "tool" and (None in kinds or not _has_objects(parts))):
        return json.dumps(content, ensure_ascii=False, default=str), []  # a number, or a tool's result as data
    if None in kinds:
        strange = parts[kinds.index(None)]
        raise ValueError(f"a message in {column} has a part that is not text, an image or a video: {strange!r:.80}")

    kept = []
    thoughts = []
    for part, kind in zip(parts, kinds, strict=True):
        if kind == "reasoning":
            thoughts.append(part.get(part["type"]) or part.get("text") or "")
        elif kind == "text":
            kept.append({"type": "text", "text": part if isinstance(part, str) else part["text"]})
        else:
            kept.append(part)
    if "media" in kinds:
        return kept, thoughts
    return "".join(part["text"] for part in kept), thoughts


def _kind(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return "text" if isinstance(part, str) else None
    kind = part.get("type") or "text"
    if kind in _TEXT_PARTS:
        is_only_text = all(key in ("type", "text") or value is None for key, value in part.items())
        return "text" if isinstance(part.get("text"), str) and (part.get("type") or is_only_text) else None
    if kind in _REASONING:
        return "reasoning"
    return "media" if isinstance(kind, str) and kind in KINDS else None


def _has_objects(parts: list[Any]) -> bool:
    return any(isinstance(part, Mapping) for part in parts)


def _call(given: Any, column: str) -> dict[str, Any]:
    given = decoded(given)
    function = given.get("function") or given if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f"each tool call in {column} needs a name and arguments, unlike {given!r:.80}")
    arguments = function.get("arguments", function.get("parameters", function.get("args"))) or {}
    if isinstance(arguments, str) and arguments.startswith('"'):  # encoded twice
        arguments = json.loads(arguments)
    arguments = decoded(arguments)
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {function['name']} in {column} are no JSON object: {arguments!r:.80}")
    arguments = json.loads(json.dumps(arguments, default=str))
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": str(given["id"]), **call} if given.get("id") else call


def _is_trained(fields: Mapping[str, Any], column: str) -> bool:
    flags = [fields[key] for key in _TRAINING_FLAGS if key in fields]
    if any(flag not in (0, 1) for flag in flags):
        raise ValueError(f"a message in {column} has the weight {flags[0]!r}, and only 0 and 1 are supported")
    return all(flags)
