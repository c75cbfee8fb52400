"""Puts the reasoning that a supervised row has in a column of its own into the trained turn."""

from typing import Any

from rlcore.data.repairs import said
from rlcore.data.words import contains_phrase, name_words, strings_in
from rlcore.episodes import Message
from rlcore.replies import THINK

_REASONING_WORDS = ("reasoning", "thinking", "thought", "thoughts", "rationale", "cot")
# Some data sets use the column for the mode in which the answer was sampled.
_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")


def with_reasoning(messages: list[Message], row: dict[str, Any], column: str | None) -> list[Message]:
    """Give the column's reasoning to the trained turn. Raise ValueError if it is unclear which turn that is."""
    trained = [index for index, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    reasoning = _missing_reasoning(row, column, [messages[index] for index in trained])
    if not (reasoning and trained):
        return messages
    index = trained[0]
    if len(trained) > 1 or said(messages[index])[0]:
        raise ValueError(
            f"it has the column {column}, and several trained turns or a turn with other reasoning. "
            f"Move the text to a turn's reasoning_content, or set data.ignore_columns=[{column}]"
        )
    return [*messages[:index], messages[index] | {"reasoning_content": reasoning}, *messages[index + 1 :]]


def with_reasoning_inline(completion: str, row: dict[str, Any], column: str | None) -> str:
    """Write the column's reasoning in <think> tags before the completion of a plain-text prompt."""
    if reasoning := _missing_reasoning(row, column, completion):
        return f"{THINK.opening}\n{reasoning}\n{THINK.closing}\n\n{completion}"
    return completion


def refuse_unread_reasoning(row: dict[str, Any], known: set[str], example: Any) -> None:
    """Raise ValueError if a column such as `rationale` or `Complex_CoT` holds text that the example lacks."""
    for name in row:
        words = name_words(str(name))
        if words and words[-1] in _REASONING_WORDS and name not in known and _missing_reasoning(row, name, example):
            raise ValueError(
                f"the model would not see the column {name}. Rename it to reasoning to train on it, "
                f"or set data.ignore_columns=[{name}]"
            )


def _missing_reasoning(row: dict[str, Any], column: str | None, present: Any) -> str | None:
    """Return the column's text, unless `present` holds it already. A list of steps gives one step a line."""
    reasoning = "\n".join(strings_in(row[column])) if column else ""
    if not reasoning or reasoning.strip().lower() in _MODES:
        return None
    return None if contains_phrase("\n".join(strings_in(present)), reasoning) else reasoning
