"""Finds the prompt and the answer among a data set's columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlcore.config import DataConfig
from rlcore.data.cells import typed_answer
from rlcore.data.datasets import Dataset
from rlcore.data.messages import as_messages, decoded, is_message, row_tools
from rlcore.episodes import Message
from rlcore.errors import UsageError, suggest
from rlcore.replies import THINK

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
_SYSTEM_PROMPTS = ("system", "system_prompt")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_STORED_CHAT = re.compile(r"""\s*(\[\s*\{\s*["'](role|content|from|value)["']\s*:|\{\s*["']from["']\s*:\s*["']gpt)""")
# The braces of a LaTeX command, as in \boxed{answer}, are no placeholder.
_PLACEHOLDER = re.compile(r"\{\{(?P<escaped>\w*)\}\}|\\[A-Za-z]+\{(?!\{)|\{(?P<column>[A-Za-z_][\w.]*)\}")


@dataclass(frozen=True)
class Columns:
    prompt: str  # empty for language modelling, which has no prompt
    answer: str | None
    system: str | None = None
    input: str | None = None  # Alpaca's, which follows the instruction
    history: str | None = None  # Alpaca's earlier exchanges
    reasoning: str | None = None  # of a completion that is text

    @classmethod
    def for_prompts(cls, dataset: Dataset, data: DataConfig) -> "Columns":
        prompt = _find_prompt(dataset, data, _PROMPTS)
        return cls._of(dataset, data, prompt, _find(dataset, data, "answer_key", _ANSWERS))

    @classmethod
    def for_demonstrations(cls, dataset: Dataset, data: DataConfig) -> "Columns":
        """Whole conversations, prompts with their completions, or plain text."""
        if text := _find_plain_text(dataset, data):
            return cls("", text)
        prompt = _find_prompt(dataset, data, (*_CONVERSATIONS, *_PROMPTS))
        if prompt.lower() in _CONVERSATIONS or prompt == data.messages_key:
            return cls._of(dataset, data, prompt, _find(dataset, data, "answer_key", _COMPLETIONS[:1]))
        completion = _find(dataset, data, "answer_key", _COMPLETIONS)
        if completion is None and isinstance(_unless_chat(lookup(dataset.rows[0], prompt)), str):
            raise UsageError(
                f"{dataset.name} has no column named {', '.join(_COMPLETIONS)}. Set data.answer_key to the one "
                f"to train on: {', '.join(map(repr, dataset.rows[0]))}."
            )
        if completion == prompt:
            raise UsageError(
                f"The column {prompt} is both the prompt and the completion, so the model would learn to repeat it. "
                "To train on all of its tokens, name it text and unset data.prompt_key and data.answer_key."
            )
        return cls._of(dataset, data, prompt, completion, _find(dataset, data, None, _REASONING))

    @classmethod
    def for_pairs(cls, dataset: Dataset, data: DataConfig) -> tuple["Columns", "Columns"]:
        """Of the chosen and of the rejected side. Without a column for the prompt, each side begins with it."""
        if data.answer_key or data.messages_key:
            raise UsageError("Pairs are in the columns chosen and rejected. Unset data.answer_key and messages_key.")
        chosen, rejected = (_find(dataset, data, None, [name]) for name in ("chosen", "rejected"))
        if not (chosen and rejected):
            raise UsageError(
                f"{dataset.name} needs the columns chosen and rejected. Give those names to two of its columns: "
                f"{', '.join(map(repr, dataset.rows[0]))}."
            )
        usual = sorted(_PROMPTS, key=lambda name: name == "messages")  # which often repeats the chosen side
        prompt = _find(dataset, data, "prompt_key", usual) or "prompt"
        return cls._of(dataset, data, prompt, chosen), cls._of(dataset, data, prompt, rejected)

    @classmethod
    def _of(
        cls, dataset: Dataset, data: DataConfig, prompt: str, answer: str | None, reasoning: str | None = None
    ) -> "Columns":
        """With the columns that go with those. One that the user has placed in some other way is left alone."""
        placed = {prompt, answer, *template_columns(data.prompt_template)}
        is_alpaca = prompt.strip().lower() == "instruction"
        others = [
            _find(dataset, data, None, _SYSTEM_PROMPTS),
            _find(dataset, data, None, ["input"]) if is_alpaca else None,
            _find(dataset, data, None, ["history"]) if is_alpaca else None,
            reasoning,
        ]
        system, input, history, reasoning = (None if name in placed else name for name in others)
        return cls(prompt, answer, system, input, history, reasoning)

    @property
    def names(self) -> set[str]:
        return {name for name in vars(self).values() if name}

    def content(self, row: dict[str, Any], template: str | None) -> str | list[Message]:
        """A row's prompt, as text or as messages. ValueError if it has none."""
        if not self.prompt:
            return ""
        content = _unless_chat(lookup(row, self.prompt))
        if self.input and isinstance(content, str | None):
            content = "\n\n".join(text for text in (content, _text(row, self.input)) if text and text.strip())
        if isinstance(content, str) and content.strip():
            content = fill(template, row, content) if template else content
            earlier = _exchanges(decoded(row[self.history])) if self.history else []
            return [*earlier, {"role": "user", "content": content}] if earlier else content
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

    def messages(self, row: dict[str, Any], content: str | list[Message]) -> list[Message]:
        """The prompt as a chat, with the row's system prompt."""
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
        """Text or messages, or None where the data set has no such column."""
        if self.answer is None:
            return None
        if (value := lookup(row, self.answer)) is None:
            raise ValueError(f"{self.answer} is empty")
        if not self.prompt and not isinstance(value, str):
            raise ValueError(f"{self.answer} must be text, but is {value!r:.80}")
        if isinstance(value, int | float):
            return str(value)
        return _unless_chat(value) if self.prompt else value

    def with_reasoning(self, completion: Any, row: dict[str, Any]) -> Any:
        """A completion that is text, as a message with the reasoning that the row has in a column of its own."""
        if reasoning := self._reasoning(completion, row):
            return [{"role": "assistant", "content": completion, "reasoning_content": reasoning}]
        return completion

    def with_reasoning_inline(self, completion: str, row: dict[str, Any]) -> str:
        """The same for a prompt that is plain text."""
        if reasoning := self._reasoning(completion, row):
            return f"{THINK.opening}\n{reasoning}\n{THINK.closing}\n\n{completion}"
        return completion

    def read(self, row: dict[str, Any], template: str | None, has_text_cells: bool) -> tuple[str | list[Message], Any]:
        """A row's prompt and its answer. `has_text_cells` is for a format that stores numbers and lists as text."""
        content = self.content(row, template)
        answer = _unless_chat(lookup(row, self.answer) if self.answer else None)
        if _are_messages(answer):
            last = as_messages(answer, self.answer or "")[-1]
            answer = last["content"] if last["role"] == "assistant" else answer
        elif has_text_cells:
            answer = typed_answer(answer)
        is_whole = isinstance(content, list) and len(content) > 1 and content[-1]["role"] == "assistant"
        if isinstance(content, list) and is_whole and self.prompt.lower() != "prompt":
            reference = content.pop()
            answer = reference["content"] if answer is None else answer
        return content, answer

    def _reasoning(self, completion: Any, row: dict[str, Any]) -> str | None:
        reasoning = row[self.reasoning] if self.reasoning else None
        is_new = isinstance(reasoning, str) and isinstance(completion, str) and reasoning.strip() not in completion
        return reasoning if is_new else None


def lookup(row: Any, key: str) -> Any:
    """A column's value. Dots lead into nested objects."""
    if key in row:
        return row[key]
    for part in key.split("."):
        row = row.get(part) if isinstance(row, Mapping) else None
    return row


def template_options(row: dict[str, Any]) -> dict[str, Any]:
    """What a row gives the chat template beside its messages."""
    options = decoded(row.get("chat_template_kwargs")) or {}
    if not isinstance(options, Mapping):
        raise ValueError("chat_template_kwargs must be an object")
    return {**options, "tools": row_tools(row)}


def template_columns(template: str | None) -> set[str]:
    """Those that a prompt template names."""
    return {match["column"].split(".")[0] for match in _PLACEHOLDER.finditer(template or "") if match["column"]}


def fill(template: str, row: dict[str, Any], prompt: str) -> str:
    """Replaces {prompt} and {column}. Other braces stay, and {{x}} gives {x}."""

    def replacement(match: re.Match[str]) -> str:
        if not (column := match["column"]):
            return match[0] if match["escaped"] is None else match[0][1:-1]
        value = prompt if column == "prompt" else lookup(row, column)
        if value is None and column == "input" and column in row:  # Alpaca's, which is often empty
            return ""
        if value is None:
            raise ValueError(f"data.prompt_template asks for {{{column}}}, and the row has only {', '.join(row)}")
        return str(value)

    if not any(match["column"] for match in _PLACEHOLDER.finditer(template)):
        raise UsageError("data.prompt_template would give every row the same prompt. Put {prompt} into it.")
    return _PLACEHOLDER.sub(replacement, template)


def _unless_chat(value: Any) -> Any:
    """Text as it is, unless it spells out messages, as a CSV cell may."""
    return decoded(value) if isinstance(value, str) and _STORED_CHAT.match(value) else value


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(each and is_message(each) for each in value)


def _text(row: dict[str, Any], column: str | None) -> str | None:
    value = row[column] if column else None
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{column} must be text, but is {value!r:.80}. Set data.ignore_columns=[{column}] to skip it")
    return None if value is None else str(value)


def _exchanges(history: Any) -> list[Message]:
    """Alpaca's pairs of an instruction and its response, as messages."""
    if _are_messages(history):
        return as_messages(history, "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history or ()):
        raise ValueError(f"history must be a list of [instruction, response] pairs, but is {history!r:.80}")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history or ())
    return [{"role": role, "content": str(text)} for pair in pairs for role, text in pair]


def _find_plain_text(dataset: Dataset, data: DataConfig) -> str | None:
    """The column `text`, unless the rows have a prompt or a completion too."""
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
    if empty := [column for column in dataset.rows[0] if column in usual and column not in data.ignore_columns]:
        raise UsageError(
            f"{dataset.name}: the column {empty[0]} is empty in every row. Fill it, or set data.prompt_key."
        )
    title = " If those are a title, remove what is above the header." * bool(dataset.text_origins)
    raise UsageError(
        f"{dataset.name} has no column named {', '.join(_PROMPTS)}. Set data.prompt_key to one "
        f"of its columns: {', '.join(map(repr, dataset.rows[0]))}.{title}"
    )


def _find(dataset: Dataset, data: DataConfig, setting: str | None, usual: Sequence[str]) -> str | None:
    """The column that the setting names, or else the first of the usual ones that holds anything."""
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
