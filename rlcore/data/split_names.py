"""Tells from the names of files, and from the `split` column of rows, which data is held out."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from rlcore.data.cells import lookup
from rlcore.data.finding import DataFile, listed
from rlcore.data.words import name_words
from rlcore.errors import UsageError

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing", "testmini", "devtest", "eval", "evaluate", "evaluation", "heldout", "holdout"),
}
_SPLIT_OF = {
    word + end: split for split, words in _SPLIT_WORDS.items() for word in words for end in ("", "s", "set", "data")
}
_SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "set", "partition")
_NESTED_SPLIT = "extra_info.split"  # verl's data has it here.


def split_in(name: str) -> str | None:
    """Return the split that a name stands for. Its last split word decides, so unit_test_train is for training."""
    split = None
    previous = ""
    for word in name_words(name):
        two_words = previous + word if word == "out" else word  # as in held_out
        split = _SPLIT_OF.get(two_words, split)
        previous = word
    return split


def require_one_split(files: Sequence[DataFile], key: str, is_training: bool) -> None:
    """Refuse files that are named for different splits. In training, a file without such a name counts as train."""
    by_split: dict[str, list[Path]] = {}
    for file, split in zip(files, _named_splits(files), strict=True):
        if split or is_training:
            by_split.setdefault(split or "train", []).append(file.path)
    if len(by_split) > 1:
        found = "; ".join(f"{split}: {listed(paths)}" for split, paths in sorted(by_split.items()))
        raise UsageError(
            f"{key} spans several splits ({found}). Name only the files of one, for example with a glob. "
            "If they do belong together, rename the files or folders."
        )


def refuse_held_out_rows(rows: Sequence[dict[str, Any]], origins: Sequence[str], ignored: Collection[str]) -> None:
    """Refuse training rows whose own `split` column says that they are held out.

    A file or hub split that is itself named for that split, and holds no other rows, was chosen on purpose.
    """
    columns = [name for name in rows[0] if str(name).strip().lower() in _SPLIT_COLUMNS]
    if "extra_info" in rows[0] and "extra_info" not in ignored:
        columns.append(_NESTED_SPLIT)
    for column in (name for name in columns if name not in ignored):
        values = [lookup(row, column) for row in rows]
        splits = [split_in(value) if isinstance(value, str) else None for value in values]
        held_out = [index for index, split in enumerate(splits) if split not in (None, "train")]
        is_named_so = split_in(Path(origins[0].rpartition(", ")[0]).name) not in (None, "train")
        is_chosen = len(set(splits)) == 1 and (is_named_so or column == _NESTED_SPLIT)
        if held_out and not is_chosen:
            first = held_out[0]
            raise UsageError(
                f"{len(held_out)} of {len(rows)} training rows belong to a held-out split (first {origins[first]}, "
                f"whose {column} is {values[first]!r}). Move them to data.val_files, or set "
                f"data.ignore_columns=[{column}] to train on them anyway."
            )


def _named_splits(files: Sequence[DataFile]) -> list[str | None]:
    """Return the split in each file's name, or else in the name of its nearest folder that not all files share."""
    paths = [file.path.absolute() for file in files]
    shared = set.intersection(*(set(path.parents) for path in paths)) if paths else set()
    holds_train = {part.parent for path in paths for part in path.parents if split_in(part.name) == "train"}
    splits = []
    for file, path in zip(files, paths, strict=True):
        root = file.root.absolute()
        names = [path.name]
        for folder in path.parents:
            # Above what the user named, a folder such as /home/dev or test_run_3 says nothing about the data.
            is_split_name = folder.name.lower().replace("_", "").replace("-", "") in _SPLIT_OF
            is_split_folder = folder.parent in holds_train or (folder == root and is_split_name)
            if folder not in shared and (root in folder.parents or is_split_folder):
                names.append(folder.name)
        splits.append(next(filter(None, map(split_in, names)), None))
    return splits
