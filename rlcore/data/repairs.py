"""Other ways to say the same conversation, for a chat template that cannot render it as it is."""

from collections.abc import Callable, Mapping
from typing import Any

from rlcore.data.messages import as_schema
from rlcore.episodes import Message
from rlcore.model.chat.template import REASONING_KEYS, Template, joined
from rlcore.model.chat.tool_format import ToolFormat
from rlcore.replies import THINK, is_in_prose, leading_reasoning

Repair = Callable[[list[Message]], list[Message]]


def said(message: Message) -> tuple[str, Any]:
    """A message's reasoning, and its content without that."""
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
    """With its reasoning where the template looks for it: in a field, or else in <think> tags before the content."""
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
    """With the calls, their results and the schemas in the format that `agent=tool` uses for this template."""
    messages = tool_format.translate(messages)
    framed, listed = tool_format.frame(messages, [as_schema(tool) for tool in tools or ()])
    return framed, listed and tools


def are_in_system_prompt(tools: Any, messages: list[Message]) -> bool:
    """Some data sets list their tools in the system prompt and in a column too."""
    text = messages[0]["content"] if messages[0]["role"] == "system" else None
    if not (isinstance(text, str) and all(isinstance(tool, Mapping) for tool in tools)):
        return False
    functions = [as_schema(tool)["function"] for tool in tools]
    spelled = [(f'"{each.get("name")}"', f"'{each.get('name')}'") for each in functions]
    has_names = all(any(name in text for name in names) for names in spelled)
    return has_names and all(each.get("description") and each["description"] in text for each in functions)


def _as_given(messages: list[Message]) -> list[Message]:
    return messages


def _alternating(messages: list[Message]) -> list[Message]:
    """Messages of one role in a row become one, and a system message after the start becomes part of a user's."""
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


def _can_merge(first: Message, second: Message) -> bool:
    if first["role"] != second["role"] or first["role"] == "tool":
        return False
    return not first.get("tool_calls") and not said(second)[0] and first.get("weight") == second.get("weight")


REPAIRS: tuple[Repair, ...] = (_as_given, _alternating, _without_system)  # the least change first
