"""Fills in `data.prompt_template` from a row."""

import re
from collections.abc import Mapping
from typing import Any

from rlcore.data.cells import lookup
from rlcore.episodes import Message
from rlcore.errors import UsageError

# The braces of a LaTeX command, as in \boxed{answer}, are not a placeholder.
_PLACEHOLDER = re.compile(r"\{\{(?P<escaped>\w*)\}\}|\\[A-Za-z]+\{(?!\{)|\{(?P<column>[A-Za-z_][\w.]*)\}")


def template_columns(template: str | None) -> set[str]:
    """Return the columns that the template's placeholders name."""
    return {match["column"].split(".")[0] for match in _PLACEHOLDER.finditer(template or "") if match["column"]}


def fill(template: str, row: dict[str, Any], prompt: str) -> str:
    """Replace {prompt} and {column} in the template. Other braces stay, and {{x}} gives {x}."""

    def replacement(match: re.Match[str]) -> str:
        if not (column := match["column"]):
            return match[0] if match["escaped"] is None else match[0][1:-1]
        value = prompt if column == "prompt" else lookup(row, column)
        if value is None and column == "input" and column in row:  # Alpaca's input is often empty.
            return ""
        if value is None and column in row:
            raise ValueError(f"data.prompt_template asks for {{{column}}}, which is empty")
        if value is None:
            raise ValueError(f"data.prompt_template asks for {{{column}}}, and the row has only {', '.join(row)}")
        return str(value)

    if not template_columns(template):
        raise UsageError("data.prompt_template would give every row the same prompt. Put {prompt} into it.")
    return _PLACEHOLDER.sub(replacement, template)


def fill_last_user_message(template: str, row: dict[str, Any], messages: list[Message]) -> None:
    """Wrap the text of the last user message in the template, in place."""
    users = [message for message in messages if message["role"] == "user"]
    content = users[-1]["content"] if users else [None]
    if isinstance(content, str):
        users[-1]["content"] = fill(template, row, content)
        return
    *parts, last = content  # The text comes after the images.
    if not (isinstance(last, Mapping) and isinstance(last.get("text"), str)):
        raise ValueError("data.prompt_template needs a user message that ends in text")
    users[-1]["content"] = [*parts, {**last, "text": fill(template, row, last["text"])}]
