"""Rewrites a conversation, without changing what it says, for a chat template that cannot render it as it is."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from rlcore.data.messages import as_schema
from rlcore.data.words import contains_phrase, strings_in
from rlcore.episodes import Message
from rlcore.model.chat.template import REASONING_KEYS, Template, joined
from rlcore.model.chat.tool_format import ToolFormat
from rlcore.replies import THINK, is_in_prose, leading_reasoning

Repair = Callable[[list[Message]], list[Message]]

_TOOLS_BLOCK = re.compile(r"<tools>((?:(?!<tools>).)*?)</tools>", re.DOTALL)
_TOOL_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)["']""")


def said(message: Message) -> tuple[str, Any]:
    """Return a message's reasoning, and its content without that reasoning."""
    content = message.get("content") or ""
    reasoning = message.get("reasoning_content") or ""
    if message["role"] != "assistant" or reasoning or not isinstance(content, str) or THINK.closing not in content:
        return reasoning, content
    start = content.index(THINK.closing)
    # Some data sets leave out the opening tag, which their model's prompt had.
    is_mentioned = is_in_prose(content, start, start + len(THINK.closing))
    thought, rest = leading_reasoning(content, "" if is_mentioned else None)
    return ("", content) if rest == content else (thought, rest.lstrip())


def with_reasoning_placed(message: Message, template: Template) -> Message:
    """Move a message's reasoning to where the template looks for it: a field, or else leading <think> tags."""
    if message["role"] != "assistant":
        return message
    reasoning, content = said(message)
    if not reasoning and content == message["content"] and THINK.closing not in str(content):
        return message
    if template.takes_reasoning_apart:
        # Given an empty field, a template does not cut the content at a tag that it only mentions.
        keys = REASONING_KEYS if reasoning else REASONING_KEYS[:1]
        return message | {"content": content} | dict.fromkeys(keys, reasoning)
    is_inline = "reasoning_content" not in message and str(message["content"]).lstrip().startswith(THINK.opening)
    if is_inline or not reasoning:
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": joined([f"{THINK.opening}\n{reasoning}\n{THINK.closing}\n\n", content])}


def with_tools_explained(
    messages: list[Message], tools: Any, tool_format: ToolFormat
) -> tuple[list[Message], list[Any] | None]:
    """Put the calls, their results and the schemas into the format that `agent=tool` uses for this template."""
    messages = tool_format.translate(messages)
    framed, listed = tool_format.frame(messages, [as_schema(tool) for tool in tools or ()])
    return framed, listed and tools


def with_tools_listed_once(messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
    """Return the messages and the tools for the template, which gets none if the system prompt lists them already.

    Hermes-style data sets have the schemas in a <tools> block of the system prompt, and in a column too.
    """
    text = messages[0]["content"] if messages[0]["role"] == "system" else None
    if not (tools and isinstance(text, str) and all(isinstance(tool, Mapping) for tool in tools)):
        return messages, tools
    functions = [as_schema(tool)["function"] for tool in tools]
    if all(_is_described_in(text, function) for function in functions):
        return messages, None
    names = {function.get("name") for function in functions}
    block = next((each for each in _TOOLS_BLOCK.finditer(text) if names & set(_TOOL_NAME.findall(each[1]))), None)
    if block is None:
        return messages, tools
    if others := set(_TOOL_NAME.findall(block[1])) - names:
        raise ValueError(f"its system prompt lists the tool {min(others)}, which its tools lack. Keep only one list")
    # The block is less complete than the column, so the column's schemas take its place.
    schemas = "\n".join(json.dumps(as_schema(tool), ensure_ascii=False) for tool in tools)
    text = f"{text[: block.start(1)]}\n{schemas}\n{text[block.end(1) :]}"
    return [messages[0] | {"content": text}, *messages[1:]], None


def _is_described_in(text: str, function: Mapping[str, Any]) -> bool:
    """Return whether the text has the function's name in quotes, and its description and its parameters."""
    name = function.get("name")
    parameters = (function.get("parameters") or {}).get("properties") or {}
    details = [*strings_in(function.get("description")), *parameters]
    if not details or (f'"{name}"' not in text and f"'{name}'" not in text):
        return False
    return all(contains_phrase(text, each) or json.dumps(each)[1:-1] in text for each in details)


def with_results_from_user(messages: list[Message]) -> list[Message]:
    """Turn tool messages into user messages, for a template that renders a result only after a structured call."""
    return [_as_user_result(message) if message["role"] == "tool" else message for message in messages]


def _as_given(messages: list[Message]) -> list[Message]:
    return messages


def _alternating(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of one role. A system message after the start becomes part of a user message."""
    merged: list[Message] = []
    for message in messages:
        if message["role"] == "system" and merged and merged[-1]["role"] != "system":
            message = message | {"role": "user"}
        if merged and _can_merge(merged[-1], message):
            contents = [content for content in (merged[-1]["content"], "\n\n", message["content"]) if content]
            content = joined(contents) if len(contents) == 3 else merged[-1]["content"] or message["content"]
            merged[-1] = merged[-1] | message | {"content": content}
        else:
            merged.append(message)
    return merged


def _without_system(messages: list[Message]) -> list[Message]:
    return _alternating([each | {"role": "user"} if each["role"] == "system" else each for each in messages])


def _with_user_first(messages: list[Message]) -> list[Message]:
    """Put an empty user message before an opening greeting, which stays untrained as under any other template."""
    first, *rest = messages = _without_system(messages)
    if first["role"] != "assistant":
        return messages
    return [{"role": "user", "content": ""}, first | {"weight": 0}, *rest]


def _as_user_result(result: Message) -> Message:
    return {"role": "user", "content": joined(["<tool_response>\n", result["content"], "\n</tool_response>"])}


def _can_merge(first: Message, second: Message) -> bool:
    if first["role"] != second["role"] or first["role"] == "tool":
        return False
    return not first.get("tool_calls") and not said(second)[0] and first.get("weight") == second.get("weight")


# The repair that changes least comes first.
REPAIRS: tuple[Repair, ...] = (_as_given, _alternating, _without_system, _with_user_first)
