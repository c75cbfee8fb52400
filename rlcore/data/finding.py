"""Finds the data files behind a path, a folder or a glob, and the split that each is named for."""

import glob
import itertools
import logging
import mimetypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlcore.data.decoding import COMPRESSIONS
from rlcore.data.files import READERS, format_of
from rlcore.errors import UsageError

log = logging.getLogger("rlcore")

# Files that describe the data, or that operating systems and other programs leave beside it.
_NO_DATA = re.compile(
    r"~\$.*|_SUCCESS|_(common_)?metadata|thumbs\.db|desktop\.ini|dataset_infos?\.json|.*\.pyc"
    r"|(readme|licen[sc]e|copying|notice|citation)([-_]\w+)?(\.(md|txt|rst|cff))?",
    re.IGNORECASE,
)
# These hold rows, so a run without them would train on a part of its data.
_UNREAD_DATA = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".zstd", *COMPRESSIONS),
    *(".xls", ".xlsm", ".xlsb", ".ods", ".arrow", ".feather", ".avro", ".orc", ".pkl"),
}
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "testmini", "devtest", "eval", "evaluation", "heldout", "holdout"),
}
_SPLIT_OF = {
    word + end: split for split, words in _SPLIT_WORDS.items() for word in words for end in ("", "set", "data")
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    root: Path  # the folder that holds what the user named


def find_files(path: Path) -> list[DataFile]:
    """The file at `path`, or the data files in that folder and its subfolders, or those that match that glob."""
    if path.exists() and not path.is_dir():
        return [DataFile(path, path.parent)]
    if path.is_dir():
        root, matches = path.absolute().parent, _children(path)
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files, unknown = [], []
    for file in _walk(matches, {path.resolve()}):
        if format_of(file):
            files.append(DataFile(file, root))
        elif file.suffix.lower() in _UNREAD_DATA:
            raise UsageError(
                f"{path} includes {file}, whose format cannot be read. Unpack it, save it as one of "
                f"{', '.join(READERS)}, or leave it out with a glob."
            )
        elif not _is_media(file):
            unknown.append(file)
    if unknown and not files:
        raise UsageError(f"{path} has no file of a known format ({', '.join(READERS)}), only {_listed(unknown)}.")
    if unknown:
        log.warning("In %s these files are of no known format, and are not read: %s.", path, _listed(unknown, 20))
    return files


def is_for_datasets(folder: Path) -> bool:
    """Whether the folder has a layout of the `datasets` library, which then chooses among its files."""
    if is_saved_dataset(folder):
        return True
    files = list(_walk(_children(folder), {folder.resolve()}))
    data = [file for file in files if format_of(file)]
    if not data:
        return bool(files)  # such as Arrow shards, or images in a folder for each class
    if any(file.parent == folder for file in data):
        return False
    card = folder / "README.md"
    has_card = card.is_file() and re.search(rb"^(configs|dataset_info):", card.read_bytes(), re.MULTILINE)
    is_image_folder = all(file.stem == "metadata" for file in data)
    return bool(has_card or is_image_folder)


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def require_one_split(files: Sequence[DataFile], key: str, is_training: bool) -> None:
    """Refuses files that are named for different splits. In training, one that is named for none counts as train."""
    by_split: dict[str, list[Path]] = {}
    for file, split in zip(files, _named_splits(files), strict=True):
        if split or is_training:
            by_split.setdefault(split or "train", []).append(file.path)
    if len(by_split) > 1:
        found = "; ".join(f"{split}: {_listed(paths)}" for split, paths in sorted(by_split.items()))
        raise UsageError(
            f"{key} spans several splits ({found}). Name only the files of one, for example with a glob. "
            "If they do belong together, rename the files or folders."
        )


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error}") from error


def _walk(paths: list[Path], seen: set[Path]) -> Iterator[Path]:
    """Each file among or under `paths` once, although `**` matches a folder and its files, and links may loop."""
    for path in paths:
        # A hub's cache links equal files to one blob, so only folders are resolved.
        place = path.resolve() if path.is_dir() else path
        if place in seen:
            continue
        seen.add(place)
        if path.is_dir():
            yield from _walk(_children(path), seen)
        elif not _NO_DATA.fullmatch(path.name):
            yield path


def _is_media(file: Path) -> bool:
    kind = mimetypes.guess_type(file.name)[0] or ""
    return kind.startswith(("image/", "video/")) or file.suffix.lower() in (".webp", ".mkv")


def _named_splits(files: Sequence[DataFile]) -> list[str | None]:
    """For each file, the split in its own name, or else in that of the nearest folder that the others do not share."""
    paths = [file.path.absolute() for file in files]
    shared = set.intersection(*(set(path.parents) for path in paths)) if paths else set()
    holds_train = {part.parent for path in paths for part in path.parents if _split_in(part.name) == "train"}
    splits = []
    for file, path in zip(files, paths, strict=True):
        root = file.root.absolute()
        names = [path.name]
        for folder in path.parents:
            # Above what the user named, a folder such as /home/dev or test_run_3 says nothing about the data.
            is_split_folder = folder.parent in holds_train or (folder == root and folder.name.lower() in _SPLIT_OF)
            if folder not in shared and (root in folder.parents or is_split_folder):
                names.append(folder.name)
        splits.append(next(filter(None, map(_split_in, names)), None))
    return splits


def _split_in(name: str) -> str | None:
    """By the last whole word that names one, since unit_test_train is for training."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next((_SPLIT_OF[word.lower()] for word in reversed(words) if word.lower() in _SPLIT_OF), None)


def _listed(paths: Sequence[Path], most: int = 5) -> str:
    more = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + more
