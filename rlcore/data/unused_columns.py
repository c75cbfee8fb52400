"""Refuses rows with a column that plainly matters to the task, and that would have no effect on the run."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rlcore.config import DataConfig
from rlcore.data.columns import Columns, template_columns
from rlcore.data.datasets import Dataset
from rlcore.episodes import Prompt
from rlcore.errors import UsageError

_PART_OF_THE_TASK = re.compile(
    r"(context|passage|paragraph|document|article|choice|option|input)s?|story|table|(choice|option)[_ ]?[a-e0-9]|[a-d]"
)
_SAMPLED_WORDS = 8


def refuse_unused_columns(prompts: Sequence[Prompt], data: DataConfig, used: Collection[str]) -> None:
    """A question cannot be answered without its context or its choices. `used` are the columns that something reads."""
    known = {*used, *data.ignore_columns, *template_columns(data.prompt_template)}
    by_columns: dict[tuple[str, ...], list[str]] = {}
    for prompt in prompts:
        if (columns := tuple(prompt.row)) not in by_columns:
            by_columns[columns] = _suspects([name for name in columns if name not in known])
        for name in by_columns[columns]:
            if not _is_in_prompt(prompt.row[name], prompt):
                raise UsageError(
                    f"{prompt.origin}: the model would not see the column {name}. Put it into the prompt, as with "
                    f'data.prompt_template="{{prompt}} {{{name}}}", or set data.ignore_columns=[{name}].'
                )


def refuse_bad_examples(dataset: Dataset, columns: Columns, data: DataConfig) -> None:
    """Supervised training imitates every row, also one that its label marks as bad."""
    name = next((name for name in dataset.rows[0] if str(name).strip().lower() == "label"), None)
    if name is None or name in columns.names or name in data.ignore_columns:
        return
    if not columns.prompt:
        raise UsageError(
            f"{dataset.name} has a text and a {name}. Set data.prompt_key={columns.answer} and data.answer_key={name} "
            f"to train on the {name}, or data.ignore_columns=[{name}] to train on the text."
        )
    labels = [str(row[name]).strip().lower().removesuffix(".0") for row in dataset.rows if row[name] is not None]
    if {*labels} <= {"true", "false", "1", "0"}:
        for origin, row in zip(dataset.origins, dataset.rows, strict=True):
            if str(row[name]).strip().lower() in ("false", "0", "0.0"):
                raise UsageError(
                    f"{origin}: its {name} is {row[name]}, and the model would learn to imitate it all the same. "
                    f"Remove the rows with that {name}, or set data.ignore_columns=[{name}]."
                )


def _suspects(names: list[str]) -> list[str]:
    found = [name for name in names if _PART_OF_THE_TASK.fullmatch(str(name).strip().lower())]
    # Columns named a and b are more often operands than choices.
    letters = [name for name in found if len(name.strip()) == 1]
    return found if len(letters) == 4 else [name for name in found if name not in letters]


def _is_in_prompt(value: Any, prompt: Prompt) -> bool:
    words = [word for text in _texts(value) for word in re.findall(r"\w+", text)]
    sample = words[:: len(words) // _SAMPLED_WORDS + 1] + words[-1:]
    shown = " ".join(_texts([prompt.content, prompt.messages])) if sample else ""
    return all(word in shown for word in sample)


def _texts(value: Any) -> Iterator[str]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | int | float):
        yield str(value)
