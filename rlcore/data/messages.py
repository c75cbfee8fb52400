"""Brings messages, calls and tool schemas into one form, whichever format a row has them in.

That form is OpenAI's, as transformers takes it. A content is text unless it holds an image or a video, a call's
arguments are an object, and reasoning is in `reasoning_content` or in <think> tags at the start of the content.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlcore.data.cells import is_missing
from rlcore.data.media import KINDS
from rlcore.data.message_keys import TRAINING_FLAGS, content_keys, is_metadata, is_trained
from rlcore.data.words import strings_in
from rlcore.episodes import Message

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response", "tool_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_CALLING_ROLES = ("function_call", "tool_call")  # In ShareGPT files, the text of such a message is the call.
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")  # These name fields, and the last two name parts too.
_CONTENT_KEYS = ("content", "value", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_REPLACED = {"from", "reasoning_details", *_REASONING, *TRAINING_FLAGS}
_LIST_OF_MESSAGES = re.compile(r"""\s*\[?\s*\{.*?["'](?:role|from)["']\s*:\s*["'](\w+)["']""", re.DOTALL)
_TOOL_RESPONSE = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)


def as_messages(value: Any, column: str) -> list[Message]:
    """Return a copy of a list of messages in the standard form. Raise ValueError if something would be lost."""
    value = decoded(value)
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise ValueError(f"{column} must be text or a list of messages, but is {value!r:.80}")
    return [message for each in value for message in _unwrapped_results(_message(each, column))]


def role_of(message: Any) -> str | None:
    """Return a message's standard role, or None if the value has no role that rlcore knows."""
    return _ROLE_OF.get(_spelled_role(message).strip().lower())


def is_chat(value: Any) -> bool:
    """Return whether a value is a list of messages, and not other records with a key such as `role` or `from`."""
    if not (isinstance(value, list) and any(map(role_of, value))):
        return False
    return all(_spelled_role(each) and any(key in each for key in (*_CONTENT_KEYS, *_CALL_KEYS)) for each in value)


def stored_chat(value: Any) -> list[Any] | None:
    """Return the messages that a text spells in JSON or Python, as a CSV cell may. Any other value gives None."""
    if not (isinstance(value, str) and _LIST_OF_MESSAGES.match(value)):
        return None
    with suppress(ValueError):
        parsed = decoded(value)
        if isinstance(parsed, Mapping) and parsed.get("from") == "gpt":  # ShareGPT pairs have one message a side.
            parsed = [parsed]
        return parsed if is_chat(parsed) else None
    return None


def is_broken_chat(value: Any) -> bool:
    """Return whether a text is meant as a list of messages, but is cut off or has a message without content."""
    start = _LIST_OF_MESSAGES.match(value) if isinstance(value, str) else None
    if not (start and start[1].lower() in _ROLE_OF and re.match(r"""\s*\[\s*\{\s*["']""", value)):
        return False
    with suppress(ValueError):
        parsed = decoded(value)
        return all(map(role_of, parsed)) and not is_chat(parsed)
    return not re.search(r"\}\s*\][^\]]*\w[^\]]*\Z", value)  # A question about a chat may follow it.


def row_tools(row: Mapping[str, Any]) -> list[Any] | None:
    """Return the schemas in the row's `tools`, or in `functions`, which is OpenAI's older name for them."""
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
    """Wrap a bare function schema as OpenAI's chat API does: {"type": "function", "function": {"name": ...}}."""
    if not isinstance(tool, Mapping) or "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def decoded(value: Any) -> Any:
    """Return a list or an object that was stored as an array, or as text in JSON or Python notation.

    Any other value is returned unchanged. Raise ValueError for text that begins like JSON and cannot be parsed.
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return _without_array(value)
    with suppress(ValueError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, RecursionError):
        return ast.literal_eval(value.strip())
    raise ValueError(f"{value!r:.60} is not valid JSON")


def _without_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _are_functions(value: Any) -> bool:
    """Return whether a `functions` column holds schemas. It may also hold something else, such as source code."""
    with suppress(ValueError):
        listed = decoded(value)
        return bool(listed) and isinstance(listed, list) and all(isinstance(f, Mapping) and "name" in f for f in listed)
    return False


def _spelled_role(message: Any) -> str:
    role = message.get("role") or message.get("from") if isinstance(message, Mapping) else None
    return role if isinstance(role, str) else ""


def _message(given: Any, column: str) -> Message:
    if not (spelled_role := _spelled_role(given)):
        raise ValueError(f"each message in {column} needs a role and a content, unlike {given!r:.80}")
    if len(given) == 2 and given.get("role") in _ROLES and isinstance(given.get("content"), str):
        return {"role": given["role"], "content": given["content"]}  # Most messages take this fast path.
    fields = {key: value for key, value in given.items() if not is_missing(value)}
    role = role_of(given) or spelled_role

    content = _pop_first(fields, _CONTENT_KEYS)
    calls = decoded(_pop_first(fields, _CALL_KEYS))
    if spelled_role.strip().lower() in _CALLING_ROLES and not calls:
        calls = decoded(content)
        content = None
    message = {key: value for key, value in fields.items() if key not in _REPLACED}
    if content is None and not calls and not content_keys(message):
        raise ValueError(f"each message in {column} needs a role and a content, unlike {given!r:.80}")
    content, thoughts = _content(content, role, column)
    reasoning = _reasoning(fields, thoughts, column)
    if (calls or reasoning) and role != "assistant":
        raise ValueError(f"a message in {column} has calls or reasoning, and its role is not assistant")

    message |= {"role": role, "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(each, column) for each in (calls if isinstance(calls, list) else [calls])]
    if role == "assistant" and not is_trained(fields, column):
        message["weight"] = 0
    return message


def _pop_first(fields: dict[str, Any], keys: Sequence[str]) -> Any:
    """Remove and return the first value that is not empty. A later key stays only if it holds something else."""
    values = {key: _without_array(fields[key]) for key in keys if key in fields}
    filled = [value for value in values.values() if value not in _EMPTY]
    first = next(iter(filled or values.values()), None)
    for key, value in values.items():
        if value in (first, *_EMPTY):
            del fields[key]
    return first


def _reasoning(fields: Mapping[str, Any], parts: list[str], column: str) -> str:
    """Join the reasoning in a message's fields and content parts. APIs often give the same text under two keys."""
    thoughts = [*(fields[key] for key in _REASONING if fields.get(key)), *parts]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise ValueError(f"the reasoning of a message in {column} is not text")
    text = "\n".join(dict.fromkeys(thoughts))
    details = decoded(fields.get("reasoning_details")) or []
    details = details if isinstance(details, list) else [details]
    # An encrypted entry has neither a text nor a summary, and nothing in it can be trained on.
    readable = [[each.get("text"), each.get("summary")] if isinstance(each, Mapping) else each for each in details]
    return "\n".join(filter(None, [text, *(each for each in strings_in(readable) if each.strip() not in text)]))


def _unwrapped_results(message: Message) -> list[Message]:
    """Split a Hermes-style tool message into its results, without the tags that the chat template writes itself."""
    content = message["content"]
    if message["role"] != "tool" or not isinstance(content, str) or not _TOOL_RESPONSE.match(content):
        return [message]
    if _TOOL_RESPONSE.sub("", content):  # It has text outside the tags too.
        return [message]
    return [message | {"content": result} for result in _TOOL_RESPONSE.findall(content)]


def _content(content: Any, role: str, column: str) -> tuple[Any, list[str]]:
    """Return a message's content in the standard form, and the reasoning among its parts."""
    if content is None or isinstance(content, str):
        return content or "", []
    parts = content if isinstance(content, list) else [content]
    kinds = list(map(_kind, parts))
    if isinstance(content, int | float) or (role == "tool" and (None in kinds or not _has_objects(parts))):
        return json.dumps(content, ensure_ascii=False, default=str), []  # It is a number, or a tool's data.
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
    fields = {**given, **function}
    arguments = _pop_first(fields, _ARGUMENT_KEYS) or {}
    others = [key for key in fields if key != "function" and not is_metadata(key)]
    if unread := [key for key in others if _without_array(fields[key]) not in _EMPTY]:
        raise ValueError(
            f"the call of {function['name']} in {column} has the key {unread[0]}, which the model would not see. "
            "Put the call's arguments under `arguments`, and remove other keys"
        )
    if isinstance(arguments, str) and arguments.startswith('"'):  # They were encoded twice.
        arguments = json.loads(arguments)
    arguments = decoded(arguments)
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {function['name']} in {column} are not a JSON object: {arguments!r:.80}")
    arguments = json.loads(json.dumps(arguments, default=str))
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": str(given["id"]), **call} if given.get("id") else call
