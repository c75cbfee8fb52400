"""Refuses rows with a column that plainly matters to the task but would not reach the model."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from rlcore.config import DataConfig
from rlcore.data.columns import SYSTEM_PROMPTS
from rlcore.data.messages import decoded
from rlcore.data.prompt_template import template_columns
from rlcore.data.words import contains_phrase, name_words, strings_in
from rlcore.episodes import Prompt
from rlcore.errors import UsageError

# A column holds text that the task needs, several choices, or one choice. The column `text` may also repeat the row.
_Kind = Literal["material", "choices", "choice", "text"]

# These match the last word of a name, so sql_context and db_schema count and context_length does not.
_MATERIAL = re.compile(
    r"(context|passage|paragraph|document|article|input|instruction|schema|table|premise|background|scenario)s?"
    r"|ctx|story|history|hypothesis|dialog(ue)?|transcript"
)
_CHOICES = re.compile(r"(choice|option|ending)s?")
_ONE_CHOICE = re.compile(r"(choice|option|opt|op|ending)[_ -]?([a-j]|\d+)|(answer|ans)[_ -]?[a-e]")
_FORMAT_WORDS = ("text", "texts", "str", "json", "list", "content")  # as in context_text
# A name with one of these words is about the answer, the reward or the row's origin, as correct_option is.
_NOT_FOR_THE_MODEL = re.compile(r"correct|gold|expected|target|tests?|original|orig|raw|seed|num|n|has|is")
_LABEL_KEYS = ("role", "from", "label", "type", "id")
# A prompt lists a choice at the start of a line, after a label such as "B)", or in quotes as in ['x', 'y'].
_LABEL = r"\(?\w{1,2} ?[.):\]、]"
_BEFORE_A_CHOICE = rf"""(?:(?:^|\n)[ \t]*[-*•]?|(?<!\w){_LABEL}\**|[\[,]\s*['"]|\[)\s*"""


def refuse_unused_columns(prompts: Sequence[Prompt], data: DataConfig, used: Collection[str]) -> None:
    """Refuse a row whose context, choices or the like are neither in its prompt nor among the `used` columns."""
    known = {*used, *data.ignore_columns, *template_columns(data.prompt_template)}
    read_system_columns = known.intersection(SYSTEM_PROMPTS)
    by_columns: dict[tuple[str, ...], dict[str, _Kind]] = {}
    for prompt in prompts:
        if (columns := tuple(prompt.row)) not in by_columns:
            by_columns[columns] = {name: kind for name, kind in _task_columns(columns).items() if name not in known}
        for name, kind in by_columns[columns].items():
            value = prompt.row[name]
            # A number under a name such as max_input is a setting.
            is_setting = isinstance(value, int | float) and kind != "choice" and len(name_words(name)) > 1
            is_copy = isinstance(value, str) and any(prompt.row.get(each) == value for each in read_system_columns)
            if not (value is None or is_setting or is_copy or _is_in_prompt(value, kind, prompt)):
                raise UsageError(
                    f"{prompt.origin}: the model would not see the column {name}. Put it into the prompt, as with "
                    f'data.prompt_template="{{prompt}} {{{name}}}", or set data.ignore_columns=[{name}].'
                )


def refuse_other_thinking(prompts: Sequence[Prompt], data: DataConfig, template: str) -> None:
    """Refuse a row whose `enable_thinking`, as verl's SFT rows have it, is not what the chat template is given."""
    name = "enable_thinking"
    if name not in template or name in data.ignore_columns:
        return
    for prompt in prompts:
        value = prompt.row.get(name)
        if isinstance(value, bool) and value != data.chat_template_kwargs.get(name):
            raise UsageError(
                f"{prompt.origin} has {name}={value}, and all rows get the same template variables. Set "
                f"data.chat_template_kwargs.{name}={str(value).lower()}, or data.ignore_columns=[{name}]."
            )


def _task_columns(names: Sequence[str]) -> dict[str, _Kind]:
    found = {name: kind for name in names if (kind := _kind_of(str(name).strip()))}
    letters = [name for name in names if re.fullmatch("[A-Ja-j]", str(name).strip())]
    spelled = {name.strip() for name in letters}
    if {"a", "b", "c", "d"} <= {letter.lower() for letter in spelled}:
        return found | dict.fromkeys(letters, "choice")
    # Two or three columns named a, b and c are more often operands than choices.
    return found | dict.fromkeys(letters, "material") if {"A", "B"} <= spelled else found


def _kind_of(name: str) -> _Kind | None:
    if name.lower() == "text":
        return "text"
    if name.lower() in SYSTEM_PROMPTS:  # Only the first of several such columns is read.
        return "material"
    if _ONE_CHOICE.fullmatch(name.lower()):
        return "choice"
    words = [word for word in name_words(name) if word not in _FORMAT_WORDS]
    if not words or any(map(_NOT_FOR_THE_MODEL.fullmatch, words)):
        return None
    if _CHOICES.fullmatch(words[-1]):
        # A name such as answer_choice or best_option holds the answer.
        return "choices" if len(words) == 1 or words[-1].endswith("s") else None
    return "material" if _MATERIAL.fullmatch(words[-1]) else None


def _is_in_prompt(value: Any, kind: _Kind, prompt: Prompt) -> bool:
    shown = "\n".join(strings_in([prompt.content, prompt.messages]))
    if isinstance(value, str) and kind in ("material", "text") and contains_phrase(shown, value):
        return True
    with suppress(ValueError):  # A CSV cell may hold a list as JSON.
        value = value if kind == "choice" else decoded(value)
    texts = list(_texts(value))
    if kind == "choice" or (kind == "choices" and len(texts) > 1):
        return all(_is_listed(text, shown) for text in texts)
    if kind == "text" and _is_rendered_row(" ".join(texts), prompt):
        return True
    return all(contains_phrase(shown, text) for text in texts)


def _is_rendered_row(text: str, prompt: Prompt) -> bool:
    """Return whether a `text` column is the row in some model's prompt format, as many data sets include it."""
    # The prompt may have been wrapped in a template or put after a history, so its columns are compared too.
    given = [prompt.row.get(name) for name in ("instruction", "question", "prompt", "problem", "query")]
    asked = [each for each in (prompt.content, *given) if isinstance(each, str) and each.strip()]
    is_conversation = not asked or any(prompt.row.get(name) is not None for name in ("messages", "conversations"))
    return is_conversation or any(contains_phrase(text, each) for each in asked)


def _is_listed(choice: str, shown: str) -> bool:
    """Return whether the prompt presents the text as a choice. A question that only mentions it does not."""
    words = r"\s+".join(map(re.escape, choice.split()))
    has_own_label = re.match(rf"(?!\d+\.\d){_LABEL}\s*\S", choice.strip())
    before = "" if has_own_label else _BEFORE_A_CHOICE
    return bool(re.search(before + words, shown))


def _texts(value: Any) -> Iterator[str]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        yield from _texts([item for key, item in value.items() if key not in _LABEL_KEYS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool) and str(value).strip():
        yield str(value)
