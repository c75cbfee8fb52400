"""Finds the prompt, the answer and their companions among a data set's columns, and reads them from a row."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.cells import is_missing, lookup, typed_answer
from rlcore.data.datasets import Dataset
from rlcore.data.messages import as_messages, decoded, is_broken_chat, is_chat, role_of, row_tools, stored_chat
from rlcore.data.prompt_template import fill, fill_last_user_message, template_columns
from rlcore.episodes import Message
from rlcore.errors import UsageError, suggest

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = (
    "prompt",
    "messages",
    "question",
    "problem",
    "query",
    "conversations",
    "conversation",
    "instruction",
    "input",
)
_ANSWERS = ("reward_model.ground_truth", "ground_truth", "answer", "solution", "completion", "output", "response")
_COMPLETIONS = ("completion", "response", "solution", "answer", "output")
SYSTEM_PROMPTS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_HISTORIES = ("history", "chat_history", "conversation_history")
_REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Columns:
    """The columns in which a data set keeps each part of a row, with methods that read those parts."""

    prompt: str  # This is empty for language modelling, which has no prompt.
    answer: str | None
    system: str | None = None
    input: str | None = None  # Alpaca's input follows the instruction.
    history: str | None = None  # These are the turns before a prompt that is text.
    reasoning: str | None = None
    answer_is_optional: bool = False  # The answer only completes conversations that lack their last turn.
    has_text_cells: bool = False  # The file format cannot store a list, so a cell may spell one.

    @classmethod
    def for_prompts(cls, dataset: Dataset, data: DataConfig) -> "Columns":
        """Find the columns of prompts to sample from, and of their reference answers."""
        prompt = _find_prompt(dataset, data, _PROMPTS)
        return cls._of(dataset, data, prompt, _find(dataset, data, "answer_key", _ANSWERS))

    @classmethod
    def for_demonstrations(cls, dataset: Dataset, data: DataConfig) -> "Columns":
        """Find the columns of whole conversations, of prompts with their completions, or of plain text."""
        if text := _find_plain_text(dataset, data):
            return cls("", text)
        prompt = _find_prompt(dataset, data, (*_CONVERSATIONS, *_PROMPTS))
        completion = _find(dataset, data, "answer_key", _COMPLETIONS)
        reasoning = _find(dataset, data, None, _REASONING)
        if prompt.lower() in _CONVERSATIONS or prompt == data.messages_key:
            is_optional = not data.answer_key and (completion or "").strip().lower() != "completion"
            return replace(cls._of(dataset, data, prompt, completion, reasoning), answer_is_optional=is_optional)
        first = lookup(dataset.rows[0], prompt)
        if completion is None and isinstance(first, str) and not stored_chat(first):
            _refuse_empty_column(dataset, data, _COMPLETIONS, "answer_key")
            raise UsageError(
                f"{dataset.name} has no column named {', '.join(_COMPLETIONS)}. Set data.answer_key to the one "
                f"to train on: {', '.join(map(repr, dataset.rows[0]))}."
            )
        if completion == prompt:
            raise UsageError(
                f"The column {prompt} is both the prompt and the completion, so the model would learn to repeat it. "
                "To train on all of its tokens, name it text and unset data.prompt_key and data.answer_key."
            )
        return cls._of(dataset, data, prompt, completion, reasoning)

    @classmethod
    def for_pairs(cls, dataset: Dataset, data: DataConfig) -> tuple["Columns", "Columns"]:
        """Find the columns of the chosen and the rejected side.

        Without a prompt column, each side begins with the prompt.
        """
        if data.answer_key or data.messages_key:
            raise UsageError("Pairs are in the columns chosen and rejected. Unset data.answer_key and messages_key.")
        chosen, rejected = (_find(dataset, data, None, [name]) for name in ("chosen", "rejected"))
        if not (chosen and rejected):
            raise UsageError(
                f"{dataset.name} needs the columns chosen and rejected. Give those names to two of its columns: "
                f"{', '.join(map(repr, dataset.rows[0]))}."
            )
        usual = sorted(_PROMPTS, key=lambda name: name == "messages")  # `messages` often repeats `chosen`.
        prompt = _find(dataset, data, "prompt_key", usual) or "prompt"
        return cls._of(dataset, data, prompt, chosen), cls._of(dataset, data, prompt, rejected)

    @classmethod
    def _of(
        cls, dataset: Dataset, data: DataConfig, prompt: str, answer: str | None, reasoning: str | None = None
    ) -> "Columns":
        """Add the columns that go with a prompt and an answer, except those that the user has placed elsewhere."""
        placed = {prompt, answer, *template_columns(data.prompt_template)}
        is_alpaca = prompt.strip().lower() == "instruction"
        history = _find(dataset, data, None, _HISTORIES)
        others = [
            _find(dataset, data, None, SYSTEM_PROMPTS),
            _find(dataset, data, None, ["input"]) if is_alpaca else None,
            history if history and (is_alpaca or _holds_earlier_turns(dataset, history, prompt)) else None,
            reasoning,
        ]
        system, input, history, reasoning = (None if name in placed else name for name in others)
        return cls(prompt, answer, system, input, history, reasoning, has_text_cells=bool(dataset.text_origins))

    @property
    def names(self) -> set[str]:
        """The names of all the columns that are read."""
        return {name for name in vars(self).values() if name and isinstance(name, str)}

    def content(self, row: dict[str, Any], template: str | None) -> str | list[Message]:
        """Return a row's prompt, as text or as messages. Raise ValueError if it has none."""
        if not self.prompt:
            return ""
        content = self._prompt_cell(row)
        if self.input and isinstance(content, str | None):
            content = "\n\n".join(text for text in (content, _text(row, self.input)) if text and text.strip())
        earlier = _exchanges(row[self.history], self.history) if self.history else []
        if isinstance(content, str) and content.strip():
            content = fill(template, row, content) if template else content
            return [*earlier, {"role": "user", "content": content}] if earlier else content
        messages = as_messages(content, self.prompt)
        if template:
            fill_last_user_message(template, row, messages)
        return messages if messages[: len(earlier)] == earlier else earlier + messages

    def messages(self, row: dict[str, Any], content: str | list[Message]) -> list[Message]:
        """Return the prompt as a chat that begins with the row's system prompt, if it has one."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if not (system := _text(row, self.system)):
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        if system.strip() not in str(messages[0]["content"]):
            raise ValueError(
                f"it has one system prompt in {self.prompt} and another in {self.system}. "
                f"Keep one, or set data.ignore_columns=[{self.system}]"
            )
        return messages

    def completion(self, row: dict[str, Any]) -> Any:
        """Return the text or messages to train on, or None if the row's conversation holds them itself."""
        if self.answer is None:
            return None
        value = self._answer_cell(row)
        if self.answer_is_optional and (value in (None, "") or self._ends_with_assistant(row)):
            return None
        if value is None:
            raise ValueError(f"{self.answer} is empty")
        if not self.prompt and not isinstance(value, str):
            raise ValueError(f"{self.answer} must be text, but is {value!r:.80}")
        return str(value) if isinstance(value, int | float) else value

    def read(self, row: dict[str, Any], template: str | None, has_text_cells: bool) -> tuple[str | list[Message], Any]:
        """Return a row's prompt and reference answer. Set `has_text_cells` for a row of a CSV, TSV or .xlsx file."""
        content = self.content(row, template)
        answer = self._answer_cell(row)
        if is_chat(answer):
            last = as_messages(answer, self.answer or "")[-1]
            answer = last["content"] if last["role"] == "assistant" else answer
        elif has_text_cells:
            answer = typed_answer(answer)
        is_whole = isinstance(content, list) and len(content) > 1 and content[-1]["role"] == "assistant"
        if isinstance(content, list) and is_whole and self.prompt.lower() != "prompt":
            reference = content.pop()
            answer = reference["content"] if answer is None else answer
        return content, answer

    def _prompt_cell(self, row: dict[str, Any]) -> Any:
        value = lookup(row, self.prompt)
        if not isinstance(value, str):
            return value
        if is_broken_chat(value) or (self.prompt.lower() in _CONVERSATIONS and value.lstrip().startswith("[{")):
            return decoded(value)  # This or `as_messages` then says what is wrong with it.
        return stored_chat(value) or value

    def _answer_cell(self, row: dict[str, Any]) -> Any:
        """Return the answer. Text that spells a chat stays text, unless that chat continues or repeats the prompt."""
        value = lookup(row, self.answer) if self.answer else None
        messages = stored_chat(value) if self.prompt else None
        if self.has_text_cells and is_broken_chat(value) and not isinstance(self._prompt_cell(row), str):
            return decoded(value)
        if not messages:
            return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
        prompt = self._prompt_cell(row)
        if prompt is None or (self.has_text_cells and self.answer in ("chosen", "rejected")):
            return messages
        if role_of(messages[0]) == "assistant":
            is_reply = not isinstance(prompt, str) or (self.has_text_cells and self.prompt.lower() != "instruction")
            return messages if is_reply else value
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return messages if _user_texts(asked, self.prompt) & _user_texts(messages, self.answer or "") else value

    def _ends_with_assistant(self, row: dict[str, Any]) -> bool:
        prompt = decoded(self._prompt_cell(row))
        return isinstance(prompt, list | tuple) and bool(prompt) and role_of(prompt[-1]) == "assistant"


def template_options(row: dict[str, Any]) -> dict[str, Any]:
    """Return the tools and the variables that a row passes to the chat template."""
    options = decoded(row.get("chat_template_kwargs")) or {}
    if not isinstance(options, Mapping):
        raise ValueError("chat_template_kwargs must be an object")
    return {**options, "tools": row_tools(row)}


def _user_texts(messages: Any, column: str) -> set[str]:
    return {str(each["content"]).strip() for each in as_messages(messages, column) if each["role"] == "user"}


def _text(row: dict[str, Any], column: str | None) -> str | None:
    value = row[column] if column else None
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{column} must be text, but is {value!r:.80}. Set data.ignore_columns=[{column}] to skip it")
    return None if value is None else str(value)


def _exchanges(history: Any, column: str) -> list[Message]:
    """Return a history as messages. It holds messages, or [instruction, response] pairs as in Alpaca's format."""
    history = decoded(history) or []
    if is_chat(history):
        return as_messages(history, column)
    pairs = list(map(decoded, history)) if isinstance(history, list | tuple) else [history]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 and not any(map(is_missing, pair)) for pair in pairs):
        raise ValueError(
            f"{column} must be a list of [instruction, response] pairs, but is {history!r:.80}. "
            f"Set data.ignore_columns=[{column}] to skip it"
        )
    roles = ("user", "assistant")
    return [{"role": role, "content": str(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _holds_earlier_turns(dataset: Dataset, history: str, prompt: str) -> bool:
    """Return whether the column has turns that go before a text prompt. A column of that name may hold anything."""
    for row in dataset.rows:
        with suppress(ValueError):
            if turns := _exchanges(row[history], history):
                text = lookup(row, prompt)
                is_text = isinstance(text, str) and not stored_chat(text)
                is_dialogue = is_chat(decoded(row[history])) or all(map(_are_texts, decoded(row[history])))
                return is_text and is_dialogue and not all(str(turn["content"]) in text for turn in turns)
    return False


def _are_texts(pair: Any) -> bool:
    return all(isinstance(each, str) for each in decoded(pair))


def _find_plain_text(dataset: Dataset, data: DataConfig) -> str | None:
    """Return the column `text`, unless the rows have a prompt or a completion too."""
    text = _find(dataset, data, None, ["text"])
    if text is None or data.messages_key or data.answer_key or data.prompt_key not in (None, text):
        return None
    if _find(dataset, data, None, _COMPLETIONS if data.prompt_key else _COMPLETIONS + _PROMPTS):
        return None
    if data.system_prompt is not None or data.prompt_template or data.prompt_format == "chat":
        raise UsageError(
            f"{dataset.name} is plain text, which has no prompt. Unset data.system_prompt, data.prompt_template and "
            "data.prompt_format, or give the rows a prompt and a completion."
        )
    return text


def _find_prompt(dataset: Dataset, data: DataConfig, usual: Sequence[str]) -> str:
    if prompt := _find(dataset, data, "prompt_key" if data.prompt_key else "messages_key", usual):
        return prompt
    _refuse_empty_column(dataset, data, usual, "prompt_key")
    title = " If those are a title, remove what is above the header." if dataset.text_origins else ""
    raise UsageError(
        f"{dataset.name} has no column named {', '.join(_PROMPTS)}. Set data.prompt_key to one "
        f"of its columns: {', '.join(map(repr, dataset.rows[0]))}.{title}"
    )


def _refuse_empty_column(dataset: Dataset, data: DataConfig, usual: Sequence[str], setting: str) -> None:
    if empty := [column for column in dataset.rows[0] if column in usual and column not in data.ignore_columns]:
        raise UsageError(
            f"{dataset.name}: the column {empty[0]} is empty in every row. Fill it, or set data.{setting}."
        )


def _find(dataset: Dataset, data: DataConfig, setting: str | None, usual: Sequence[str]) -> str | None:
    """Return the column that the setting names, or else the first of the usual ones that holds anything."""
    given = getattr(data, setting) if setting else None
    spellings = {str(column).strip().lower(): column for column in dataset.rows[0]}
    for name in [given] if given else usual:
        key = name if name in dataset.rows[0] else spellings.get(name.lower(), name)
        is_column = key in dataset.rows[0] or key.split(".")[0] in dataset.rows[0]
        is_ignored = not given and key in data.ignore_columns
        if is_column and not is_ignored and any(lookup(row, key) is not None for row in dataset.rows):
            return key
    if given:
        raise UsageError(f"data.{setting}: {dataset.name} has no column {given}. {suggest(given, spellings.values())}")
    return None
