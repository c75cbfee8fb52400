"""Finds the rows behind `data.train_files` and `data.val_files`."""

import glob
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.data.files import READERS, Located, read_file, without_borrowed_nulls
from rlcore.episodes import Prompt
from rlcore.errors import UsageError, suggest
from rlcore.targets import is_target, load_target

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query")
_SPLITS = {"train": ["train"], "val": ["validation", "val", "dev", "test"]}
_ENTRY_KEYS = {"path", "name", "split", "weight"}


@dataclass
class Dataset:
    name: str
    origins: list[str]
    rows: list[dict[str, Any]]  # each has every column, if only as None
    index: int = 0
    weight: float | None = None

    def prompt(self, origin: str, row: dict[str, Any]) -> Prompt:
        """With no tokens yet."""
        source = str(row.get("data_source") or self.name)
        return Prompt(np.zeros(0, np.int32), row, origin, data_source=source, dataset=self.index, weight=self.weight)


def read_datasets(spec: Any, split: str) -> list[Dataset]:
    """The data sets of one entry or a list of entries. `split` is "train" or "val"."""
    key = f"data.{split}_files"
    listed = isinstance(spec, list | tuple) and spec and not _is_row(spec[0])
    entries, datasets = spec if listed else [spec], []
    weights = [entry.get("weight") if _is_entry(entry) else None for entry in entries]
    if weights != [None] * len(weights):
        if split != "train":
            raise UsageError(f"{key} takes no weights, since validation sees every row once. Remove them.")
        if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights):
            raise UsageError(f"{key}: give every entry a weight above 0, as in {{path: ..., weight: 2}}, or none.")
    for index, (entry, weight) in enumerate(zip(entries, weights, strict=True)):
        path = entry["path"] if _is_entry(entry) else entry
        name = fspath(path) if isinstance(path, str | PathLike) else key
        datasets.append(replace(_collect(name, _rows(entry, split, key)), index=index, weight=weight))
    return datasets


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not _is_entry(value) and not _is_table(value)


def _is_entry(value: Any) -> bool:
    """A row may have a column named path too, but then also a prompt."""
    return isinstance(value, Mapping) and "path" in value and not set(PROMPT_COLUMNS) & set(value)


def _is_table(value: Any) -> bool:
    return hasattr(value, "column_names")


def _collect(name: str, located: Iterable[Located]) -> Dataset:
    dataset = Dataset(name, [], [])
    columns: dict[str, None] = {}
    for origin, row in located:
        if not isinstance(row, Mapping):
            raise UsageError(f'{origin} is not an object. Make each row one, as in {{"prompt": ...}}.')
        columns |= dict.fromkeys(row)
        dataset.origins.append(origin)
        dataset.rows.append(dict(row))
    if not dataset.rows:
        raise UsageError(f"{name} holds no rows. Add some, or check that it is the right file.")
    dataset.rows = [row if len(row) == len(columns) else columns | row for row in dataset.rows]
    return dataset


def _rows(entry: Any, split: str, key: str) -> Iterator[Located]:
    options: dict[str, Any] = {}
    if _is_entry(entry):
        for unknown in sorted(set(entry) - _ENTRY_KEYS):
            raise UsageError(f"Unknown key {unknown} in an entry of {key}. {suggest(unknown, _ENTRY_KEYS)}")
        options = {name: value for name, value in entry.items() if name != "weight"}
        entry = options.pop("path", None)
    if not isinstance(entry, str | PathLike):
        return _from_object(entry, key)
    text = str(fspath(entry))
    path = Path(text).expanduser()
    if (path.is_dir() and (options or not _files_in(path))) or _is_hub_name(text, path):
        return _from_hub(str(path), options.get("name"), options.get("split"), split)
    if options:
        raise UsageError(f"{key}: name and split choose within a hub data set, and {text} is none. Remove them.")
    if is_target(text):
        return _from_object(load_target(text)(), text)
    files = _files_in(path) if path.is_dir() else [path] if path.exists() else _matching(path)
    if not files:
        raise UsageError(f"{key}: there is no file {text} (looking from {Path.cwd()}). Check the path.")
    if path.is_dir() and len({part for f in files for part in re.findall("train|val|test", f.stem)}) > 1:
        raise UsageError(f"{key}: {text} holds several splits. Name the files of one, as in {path}/{split}*.")
    return (row for file in files for row in read_file(file))


def _files_in(folder: Path) -> list[Path]:
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():  # from save_to_disk
        return []
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in READERS and file.name[0] != ".")


def _matching(pattern: Path) -> list[Path]:
    return sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207


def _is_hub_name(text: str, path: Path) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", text)) and path.suffix.lower() not in READERS and not path.exists()


def _from_object(rows: Any, name: str) -> Iterator[Located]:
    if hasattr(rows, "to_pylist") or hasattr(rows, "features"):  # an Arrow table, or a datasets.Dataset
        rows = map(without_borrowed_nulls, rows.to_pylist() if hasattr(rows, "to_pylist") else rows)
    elif hasattr(rows, "notna"):  # a pandas frame
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise UsageError(
            f"{name} must be a path, {{path: ...}}, rows, or a list of those, not {rows!r:.80}. "
            "Of a DatasetDict give one split, and make columns into rows with Dataset.from_dict."
        )
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _from_hub(path: str, name: str | None, split: str | None, purpose: str) -> Iterator[Located]:
    import datasets

    try:
        if any((Path(path) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(path)
            loaded = loaded[split] if split else loaded
        else:
            loaded = datasets.load_dataset(path, name, split=split)
    except Exception as error:
        raise UsageError(
            f"{path} is neither a local file nor a data set that can be loaded. Check the name and the "
            f"network; choose a subset with {{path: {path}, name: ..., split: ...}}.\n{error}"
        ) from error
    if isinstance(loaded, dict):
        split = next((usual for usual in _SPLITS[purpose] if usual in loaded), None)
        if split is None:
            raise UsageError(f"{path} has the splits {', '.join(loaded)}. Choose: {{path: {path}, split: ...}}.")
        loaded = loaded[split]
    return _from_object(loaded, f"{path} ({split})" if split else path)
