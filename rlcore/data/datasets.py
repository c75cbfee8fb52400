"""Finds the rows behind `data.train_files` and `data.val_files`."""

import copy
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.cells import is_missing
from rlcore.data.files import TEXT_CELL_FORMATS, Located, format_of, read_file, without_borrowed_nulls
from rlcore.data.finding import DataFile, find_files, is_for_datasets, is_saved_dataset
from rlcore.data.split_names import refuse_held_out_rows, require_one_split
from rlcore.episodes import Prompt
from rlcore.errors import UsageError, suggest
from rlcore.registry.targets import is_target, load_target

log = logging.getLogger("rlcore")

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query")
_ROW_COLUMNS = {*PROMPT_COLUMNS, "instruction", "conversations", "text", "chosen", "rejected"}
_SPLITS = {"train": ["train"], "val": ["validation", "val", "dev", "test"]}
_ENTRY_KEYS = {"path", "name", "split", "weight"}
_MEDIA_FEATURES = {"Image", "Video", "Audio", "Pdf"}  # These are feature types of the `datasets` library.


@dataclass
class Dataset:
    """The rows of one entry of data.train_files or data.val_files, each with its place in its file."""

    name: str
    origins: list[str]
    rows: list[dict[str, Any]]  # Every row has every column, with None for a missing value.
    index: int = 0
    weight: float | None = None
    text_origins: set[str] = field(default_factory=set)  # These rows are from CSV, TSV and .xlsx files.

    def has_text_cells(self, origin: str) -> bool:
        """Return whether the row comes from a format that stores numbers and lists as text."""
        return origin in self.text_origins

    def prompt(self, origin: str, row: dict[str, Any]) -> Prompt:
        """Return a Prompt for the row. Its content and tokens are filled in later."""
        source = str(row.get("data_source") or self.name)
        return Prompt(np.zeros(0, np.int32), row, origin, data_source=source, dataset=self.index, weight=self.weight)


def datasets_of(rows: Any) -> list[Dataset]:
    """Return the data sets of the rows that a Session is given."""
    return [] if isinstance(rows, list | tuple) and not rows else read_datasets(rows, "train", key="rows")


def read_split(split: str, data: DataConfig) -> list[Dataset]:
    """Read data.train_files or data.val_files. Training rows that are marked as held out are refused."""
    datasets = read_datasets(getattr(data, f"{split}_files"), split)
    if split == "train":
        for dataset in datasets:
            refuse_held_out_rows(dataset.rows, dataset.origins, data.ignore_columns)
    return datasets


def read_datasets(spec: Any, split: str, key: str | None = None) -> list[Dataset]:
    """Read an entry or a list of entries. `split` is "train" or "val", and `key` names them in messages."""
    key = key or f"data.{split}_files"
    entries = entries_of(spec)
    weights = [entry.get("weight") if _is_entry(entry) else None for entry in entries]
    if weights != [None] * len(weights):
        if split != "train":
            raise UsageError(f"{key} takes no weights, since validation sees every row once. Remove them.")
        if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights):
            raise UsageError(f"{key}: give every entry a weight above 0, as in {{path: ..., weight: 2}}, or none.")
    files = [_files_of(entry, split, key) for entry in entries]
    if split == "train":
        require_one_split([file for own in files for file in own], key, is_training=True)
    datasets = []
    for index, entry in enumerate(entries):
        location = location_of(entry)
        name = fspath(location) if isinstance(location, str | PathLike) else key
        dataset = Dataset(name, [], [], index, weights[index])
        _fill(dataset, _from_files(files[index], dataset) if files[index] else _from_elsewhere(entry, split, key))
        datasets.append(dataset)
    return datasets


def entries_of(spec: Any) -> list[Any]:
    """Return the entries of `data.train_files` or `data.val_files`. A list of rows is one entry."""
    is_list_of_entries = isinstance(spec, list | tuple) and spec and not _is_row(spec[0])
    return list(spec) if is_list_of_entries else [spec]


def location_of(entry: Any) -> Any:
    """Return an entry's path, hub name, function or rows, without its options."""
    return entry["path"] if _is_entry(entry) else entry


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not _is_entry(value) and not _is_table(value)


def _is_entry(value: Any) -> bool:
    """Tell {path: ...} from a row that has a column named path. Such a row also has a column with its text."""
    return isinstance(value, Mapping) and "path" in value and not _ROW_COLUMNS & {str(name).lower() for name in value}


def _is_table(value: Any) -> bool:
    return hasattr(value, "column_names")


def _fill(dataset: Dataset, located: Iterable[Located]) -> None:
    columns: dict[str, None] = {}
    for origin, row in located:
        if not isinstance(row, Mapping):
            raise UsageError(f'{origin} is not an object. Make each row one, as in {{"prompt": ...}}.')
        columns |= dict.fromkeys(row)
        dataset.origins.append(origin)
        dataset.rows.append({name: None if is_missing(value) else value for name, value in row.items()})
    if not dataset.rows:
        raise UsageError(f"{dataset.name} holds no rows. Add some, or check that it is the right file.")
    dataset.rows = [row if len(row) == len(columns) else columns | row for row in dataset.rows]


def _options(entry: Any, key: str) -> dict[str, Any]:
    """Return the subset and the split that an entry chooses."""
    if not _is_entry(entry):
        return {}
    if unknown := sorted(set(entry) - _ENTRY_KEYS):
        raise UsageError(f"Unknown key {unknown[0]} in an entry of {key}. {suggest(unknown[0], _ENTRY_KEYS)}")
    return {name: entry[name] for name in ("name", "split") if name in entry}


def _files_of(entry: Any, split: str, key: str) -> list[DataFile]:
    """Return an entry's files. There are none for rows, a function, or a data set that `datasets` loads."""
    location = location_of(entry)
    options = _options(entry, key)
    if not isinstance(location, str | PathLike):
        return []
    text = str(fspath(location))
    path = Path(text).expanduser()
    if (path.is_dir() and (options or is_for_datasets(path))) or _is_hub_name(text, path):
        return []
    if options:
        raise UsageError(f"{key}: name and split choose within a hub data set, and {text} is not one. Remove them.")
    if is_target(text):
        return []
    files = find_files(path)
    if not files:
        missing = f"no data file in {text}" if path.is_dir() else f"no file {text}"
        raise UsageError(f"{key}: there is {missing} (looking from {Path.cwd()}). Check the path.")
    if split != "train" and path.is_dir():
        require_one_split(files, key, is_training=False)
    return files


def _is_hub_name(text: str, path: Path) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", text)) and not format_of(path) and not path.exists()


def _from_files(files: list[DataFile], dataset: Dataset) -> Iterator[Located]:
    """Yield the rows of the files, and note in `dataset` which of them have only text cells."""
    for file in files:
        has_text_cells = format_of(file.path) in TEXT_CELL_FORMATS
        is_empty = True
        for origin, row in read_file(file.path):
            is_empty = False
            if has_text_cells:
                dataset.text_origins.add(origin)
            yield origin, row
        if is_empty and len(files) > 1:
            log.warning("%s holds no rows.", file.path)


def _from_elsewhere(entry: Any, split: str, key: str) -> Iterator[Located]:
    location = location_of(entry)
    options = _options(entry, key)
    if not isinstance(location, str | PathLike):
        return _from_object(location, key)
    text = str(fspath(location))
    if is_target(text):
        return _from_object(load_target(text)(), text)
    return _from_hub(str(Path(text).expanduser()), options.get("name"), options.get("split"), split)


def _undecoded(dataset: Any) -> Any:
    """Make a `datasets` data set give its images as bytes or paths.

    Decoding them would fetch URLs and keep every pixel in memory.
    """
    if hasattr(dataset, "decode"):  # It is a streamed data set.
        return dataset.decode(False) if dataset.features else dataset
    if not hasattr(dataset, "info") or dataset.format["type"] == "custom":  # A user's transform needs pixels.
        return dataset
    dataset = copy.deepcopy(dataset)  # The copy shares the Arrow table.
    features = [dataset.info.features]
    for feature in features:
        if isinstance(feature, Mapping):
            features += feature.values()
        elif hasattr(feature, "feature"):  # a list
            features.append(feature.feature)
        elif type(feature).__name__ in _MEDIA_FEATURES:
            feature.decode = False
    return dataset


def _from_object(rows: Any, name: str) -> Iterator[Located]:
    if hasattr(rows, "to_pylist") or hasattr(rows, "features"):  # an Arrow table, or a datasets.Dataset
        rows = map(without_borrowed_nulls, rows.to_pylist() if hasattr(rows, "to_pylist") else _undecoded(rows))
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
        if is_saved_dataset(Path(path)):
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
