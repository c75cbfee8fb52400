"""Finds the prompt and the answer among a data set's columns."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlcore.config import DataConfig
from rlcore.data.datasets import PROMPT_COLUMNS, Dataset
from rlcore.data.media import KINDS
from rlcore.episodes import Message
from rlcore.errors import UsageError, suggest

_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer", "solution", "completion")
_COMPLETIONS = ("completion", "response", "solution", "answer", "output")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
_STORED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# The braces of a LaTeX command, as in \boxed{answer}, are no placeholder.
_PLACEHOLDER = re.compile(r"\{\{(?P<escaped>\w*)\}\}|\\[A-Za-z]+\{(?!\{)|\{(?P<column>[A-Za-z_][\w.]*)\}")


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None

    @classmethod
    def for_prompts(cls, dataset: Dataset, data: DataConfig) -> "Columns":
        prompt = _find_prompt(dataset, data, PROMPT_COLUMNS)
        return cls(prompt, _find(dataset, "answer_key", data.answer_key, _ANSWERS))

    @classmethod
    def for_demonstrations(cls, dataset: Dataset, data: DataConfig) -> "Columns":
        """Whole conversations, or prompts with their completions."""
        prompt = _find_prompt(dataset, data, ("messages", *PROMPT_COLUMNS))
        if prompt.lower() == "messages" or (prompt == data.messages_key):
            return cls(prompt, _find(dataset, "answer_key", data.answer_key, _COMPLETIONS[:1]))
        completion = _find(dataset, "answer_key", data.answer_key, _COMPLETIONS)
        if completion is None and isinstance(lookup(dataset.rows[0], prompt), str):
            raise UsageError(
                f"{dataset.name} has no column named {', '.join(_COMPLETIONS)}. Set data.answer_key to the one "
                f"to train on: {', '.join(map(repr, dataset.rows[0]))}."
            )
        return cls(prompt, completion)

    @classmethod
    def for_pairs(cls, dataset: Dataset, data: DataConfig) -> tuple["Columns", "Columns"]:
        """Of the chosen and of the rejected side. Without a column for the prompt, each side begins with it."""
        if data.answer_key or data.messages_key:
            raise UsageError("Pairs are in the columns chosen and rejected. Unset data.answer_key and messages_key.")
        chosen, rejected = (_find(dataset, "", None, [name]) for name in ("chosen", "rejected"))
        if not (chosen and rejected):
            raise UsageError(
                f"{dataset.name} needs the columns chosen and rejected. Give those names to two of its columns: "
                f"{', '.join(map(repr, dataset.rows[0]))}."
            )
        prompt = _find(dataset, "prompt_key", data.prompt_key, [name for name in PROMPT_COLUMNS if name != "messages"])
        return cls(prompt or "prompt", chosen), cls(prompt or "prompt", rejected)

    def content(self, row: dict[str, Any], template: str | None) -> str | list[Message]:
        """A row's prompt, as text or as messages. ValueError if it has none."""
        content = _unless_chat(lookup(row, self.prompt))
        if isinstance(content, str) and content.strip():
            return fill(template, row, content) if template else content
        messages = as_messages(content, self.prompt)
        users = [message for message in messages if message["role"] == "user"]
        if template and users and isinstance(users[-1]["content"], str):
            users[-1]["content"] = fill(template, row, users[-1]["content"])
        elif template:  # the text after its images
            *parts, last = users[-1]["content"] if users else [None]
            if not (isinstance(last, Mapping) and isinstance(last.get("text"), str)):
                raise ValueError("data.prompt_template needs a user message that ends in text")
            users[-1]["content"] = [*parts, {**last, "text": fill(template, row, last["text"])}]
        return messages

    def completion(self, row: dict[str, Any]) -> Any:
        """Text or messages, or None where the data set has no such column."""
        if self.answer is None:
            return None
        if (value := lookup(row, self.answer)) is None:
            raise ValueError(f"{self.answer} is empty")
        return str(value) if isinstance(value, int | float) else _unless_chat(value)

    def read(self, row: dict[str, Any], template: str | None) -> tuple[str | list[Message], Any]:
        """A row's prompt and its answer."""
        content, answer = self.content(row, template), _unless_chat(lookup(row, self.answer) if self.answer else None)
        if isinstance(content, list) and self.prompt.lower() != "prompt" and _ends_with_assistant(content[1:]):
            last = content.pop()  # a whole conversation: its last turn is the reference
            answer = [last] if answer is None else answer
        return content, answer[-1].get("content") if _ends_with_assistant(answer) else answer


def lookup(row: Any, key: str) -> Any:
    """A column's value. Dots lead into nested objects."""
    if key in row:
        return row[key]
    for part in key.split("."):
        row = row.get(part) if isinstance(row, Mapping) else None
    return row


def as_messages(value: Any, column: str) -> list[Message]:
    """A copy of a list of messages, checked."""
    value = decoded(value)
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise ValueError(f"{column} must be text or a list of messages, but is {value!r:.80}")
    for message in value:
        is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_message or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise ValueError(f"each message in {column} needs a role and a content, unlike {message!r:.80}")
        if (role := _ROLES.get(message["role"].strip().lower(), message["role"])) != message["role"]:
            raise ValueError(f"chat templates know the role {message['role']!r} in {column} as {role!r}")
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if any(isinstance(part, Mapping) and part.get("type", "text") not in ("text", *KINDS) for part in parts):
            raise ValueError(f"a message in {column} has a part that is not text, an image or a video")
    return [{"role": None, "content": ""} | {k: v for k, v in m.items() if v is not None} for m in value]


def decoded(value: Any) -> Any:
    """A list or an object that was stored as an array, or as text in JSON's or Python's notation."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value.tolist() if hasattr(value, "tolist") else value
    with suppress(ValueError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, RecursionError):
        return ast.literal_eval(value.strip())
    raise ValueError(f"{value!r:.60} is not valid JSON")


def template_options(row: dict[str, Any]) -> dict[str, Any]:
    """What a row gives the chat template beside its messages."""
    options = decoded(row.get("chat_template_kwargs")) or {}
    if not isinstance(options, Mapping):
        raise ValueError("chat_template_kwargs must be an object")
    return {**options, "tools": decoded(row.get("tools"))}


def fill(template: str, row: dict[str, Any], prompt: str) -> str:
    """Replaces {prompt} and {column}. Other braces stay, and {{x}} gives {x}."""

    def replacement(match: re.Match[str]) -> str:
        if not (column := match["column"]):
            return match[0] if match["escaped"] is None else match[0][1:-1]
        value = prompt if column == "prompt" else lookup(row, column)
        if value is None:
            raise ValueError(f"data.prompt_template asks for {{{column}}}, and the row has only {', '.join(row)}")
        return str(value)

    if not any(match["column"] for match in _PLACEHOLDER.finditer(template)):
        raise UsageError("data.prompt_template would give every row the same prompt. Put {prompt} into it.")
    return _PLACEHOLDER.sub(replacement, template)


def _unless_chat(value: Any) -> Any:
    """Text as it is, unless it spells out messages, as a CSV cell may."""
    return decoded(value) if isinstance(value, str) and _STORED_CHAT.match(value) else value


def _ends_with_assistant(value: Any) -> bool:
    last = value[-1] if isinstance(value, list) and value else None
    return isinstance(last, Mapping) and last.get("role") == "assistant"


def _find_prompt(dataset: Dataset, data: DataConfig, usual: Sequence[str]) -> str:
    setting = "prompt_key" if data.prompt_key else "messages_key"
    if prompt := _find(dataset, setting, getattr(data, setting), usual):
        return prompt
    if empty := [column for column in dataset.rows[0] if column in usual]:
        raise UsageError(
            f"{dataset.name}: the column {empty[0]} is empty in every row. Fill it, or set data.prompt_key."
        )
    title = " If those are a title, remove what is above the header." * dataset.name.lower().endswith((".csv", ".tsv"))
    raise UsageError(
        f"{dataset.name} has no column named {', '.join(PROMPT_COLUMNS)}. Set data.prompt_key to one "
        f"of its columns: {', '.join(map(repr, dataset.rows[0]))}.{title}"
    )


def _find(dataset: Dataset, setting: str, given: str | None, usual: Sequence[str]) -> str | None:
    spellings = {str(column).strip().lower(): column for column in dataset.rows[0]}
    for name in [given] if given else usual:
        key = name if name in dataset.rows[0] else spellings.get(name.lower(), name)
        is_column = key in dataset.rows[0] or key.split(".")[0] in dataset.rows[0]
        if is_column and any(lookup(row, key) is not None for row in dataset.rows):
            return key
    if given:
        raise UsageError(f"data.{setting}: {dataset.name} has no column {given}. {suggest(given, spellings.values())}")
    return None
