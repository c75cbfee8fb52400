"""Keeps validation rows out of training, as `data.val_overlap` says."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from rlcore.config import DataConfig
from rlcore.data.datasets import PROMPT_COLUMNS, entries_of, location_of
from rlcore.data.rows import Kept, text_digest
from rlcore.episodes import Group, Prompt, Trajectory
from rlcore.errors import UsageError

log = logging.getLogger("rlcore")

Row = TypeVar("Row", Prompt, Group)

_IN_THE_TOKENS = {*PROMPT_COLUMNS, "image", "images", "video", "videos"}
_PROVENANCE = {"split", "source", "data_source", "dataset"}
_ROW_NUMBERS = {"id", "idx", "index", "uid", "uuid", "unnamed: 0", "__index_level_0__"}


def without_overlap(train: Kept[Row], val: Sequence[Row], data: DataConfig) -> Kept[Row]:
    """Return the rows to train on. Those that are validation rows too are refused, dropped or kept."""
    if data.val_overlap == "keep" or not train or not val:
        return train
    twins = _twins(train, val, data, _text_identity) | _twins(train, val, data, _identity)
    if not twins:
        return train
    first = min(twins)
    found = (
        f"{len(twins)} of {len(train)} training rows are validation rows too "
        f"(first {_prompt(train[first]).origin}, which is {_prompt(val[twins[first]]).origin})"
    )
    if len(twins) == len(train):
        raise UsageError(f"{found}. Validate on other rows, or set data.val_overlap=keep to train on them anyway.")
    if data.val_overlap == "error":
        raise UsageError(
            f"{found}. Set data.val_overlap=drop to leave them out of training, or keep to train on them anyway."
        )
    log.warning("%s, and are left out of training.", found)
    kept = copy.copy(train)
    kept[:] = [row for index, row in enumerate(train) if index not in twins]
    return kept


def _twins(
    train: Sequence[Row], val: Sequence[Row], data: DataConfig, identity: Callable[[Row], Hashable]
) -> dict[int, int]:
    """Map the index of each training row that is a validation row too to the index of that validation row."""
    train_keys = [identity(row) for row in train]
    meant = _given_for_both(train, val, data)
    in_val = defaultdict(list)
    for index, row in enumerate(val):
        if _prompt(row).dataset not in meant:
            in_val[identity(row)].append(index)
    in_train = defaultdict(list)
    for index, key in enumerate(train_keys):
        if key in in_val:
            in_train[key].append(index)
    # Where every row has the same prompt, a column such as `id` is what chooses the task.
    ignored = _IN_THE_TOKENS | _PROVENANCE | (_ROW_NUMBERS if len(set(train_keys)) > 1 else set())
    twins: dict[int, int] = {}
    for key, own in in_train.items():
        tasks = _tasks([train[index] for index in own], [val[index] for index in in_val[key]], ignored)
        validated = dict(zip(tasks[len(own) :], in_val[key], strict=True))
        twins |= {index: validated[task] for index, task in zip(own, tasks, strict=False) if task in validated}
    return twins


def _prompt(row: Prompt | Group) -> Prompt:
    return row.prompt if isinstance(row, Group) else row


def _identity(row: Prompt | Group) -> Hashable:
    """Return a key for the tokens of a row: those of a prompt, or all those of a demonstration or a pair."""
    if isinstance(row, Prompt):
        return _digest(row), row.agent
    return frozenset(_digest(trajectory) for episode in row.episodes for trajectory in episode.trajectories)


def _text_identity(row: Prompt | Group) -> Hashable:
    """Return a key that is equal for rows whose texts differ at most in white space."""
    if isinstance(row, Prompt):
        return text_digest([row.messages or row.content, row.tools]), row.agent
    return getattr(row, "text_digests", None) or _identity(row)


def _digest(text: Prompt | Trajectory) -> bytes:
    return xxhash.xxh3_128_digest(text.token_ids.tobytes() + "".join(each.key for each in text.media).encode())


def _tasks(train: Sequence[Row], val: Sequence[Row], ignored: set[str]) -> list[Hashable]:
    """Return a key for each row of `train` and then of `val`, which is equal for rows that set the same task.

    All the rows have the same identity.
    """
    rows = [*train, *val]
    if isinstance(rows[0], Group):
        return [None] * len(rows)
    prompts = [_prompt(row) for row in rows]
    # A question that each side asks once is settled by its answer, whatever notes its other columns hold.
    if len(rows) == 2 and all(prompt.answer is not None for prompt in prompts):
        return [_spelled(prompt.answer) for prompt in prompts]
    # Otherwise the task may lie in another column, such as an environment's seed or a program's tests.
    columns = [dict(_leaves(prompt.row, ignored)) | dict(_leaves({"": prompt.answer}, ignored)) for prompt in prompts]
    on_both_sides = sorted(set().union(*columns[: len(train)]) & set().union(*columns[len(train) :]))
    return [tuple(map(own.get, on_both_sides)) for own in columns]


def _leaves(row: Mapping[Any, Any], ignored: set[str], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in row.items():
        if value is None or str(name).lower() in ignored:
            continue
        if isinstance(value, Mapping):
            yield from _leaves(value, ignored - _IN_THE_TOKENS, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _spelled(value)


def _spelled(value: Any) -> str:
    """Return the same text for 4, 4.0 and "4", and for a list and an array, since the two files' formats may differ."""
    return str(value.tolist() if hasattr(value, "tolist") else value).strip().removesuffix(".0")


def _given_for_both(train: Sequence[Row], val: Sequence[Row], data: DataConfig) -> set[int]:
    """Return the indices of the entries of data.val_files that the user has also listed in data.train_files."""
    train_entries = _entries(train, data.train_files)
    meant = set()
    for index, (place, rows) in _entries(val, data.val_files).items():
        # The rows must be equal too, since one hub name stands for another split on each side.
        alike = [own for other, own in train_entries.values() if other == place and len(own) == len(rows)]
        if any(all(map(_is_same_row, own, rows)) for own in alike):
            meant.add(index)
    if data.val_overlap == "drop" and len(meant) < len(train_entries):  # Other entries are left to train on.
        return set()
    return meant


def _entries(rows: Sequence[Row], spec: Any) -> dict[int, tuple[Path | None, list[Row]]]:
    """Return each entry's path and rows, by the entry's index."""
    entries: dict[int, tuple[Path | None, list[Row]]] = {
        index: (_place(entry), []) for index, entry in enumerate(entries_of(spec))
    }
    for row in rows:
        entries[_prompt(row).dataset][1].append(row)
    return entries


def _is_same_row(first: Row, second: Row) -> bool:
    columns = [dict(_leaves(_prompt(row).row, _IN_THE_TOKENS)) for row in (first, second)]
    return _identity(first) == _identity(second) and columns[0] == columns[1]


def _place(entry: Any) -> Path | None:
    """Return an entry's resolved path, or None for rows from Python."""
    location = location_of(entry)
    return Path(location).expanduser().resolve() if isinstance(location, str | PathLike) else None
