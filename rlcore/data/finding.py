"""Finds the data files behind a path, a folder or a glob."""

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


@dataclass(frozen=True)
class DataFile:
    """A data file, with the folder that holds the file, folder or glob that the user named."""

    path: Path
    root: Path


def find_files(path: Path) -> list[DataFile]:
    """Return the file at `path`, the data files under that folder, or those that match that glob."""
    if path.exists() and not path.is_dir():
        return [DataFile(path, path.parent)]
    if path.is_dir():
        root = path.absolute().parent
        matches = _children(path)
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = []
    unknown = []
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
        raise UsageError(f"{path} has no file of a known format ({', '.join(READERS)}), only {listed(unknown)}.")
    if unknown:
        log.warning("In %s these files are of no known format, and are not read: %s.", path, listed(unknown, 20))
    return files


def is_for_datasets(folder: Path) -> bool:
    """Return whether the folder has a layout of the `datasets` library, which then chooses among its files."""
    if is_saved_dataset(folder):
        return True
    files = list(_walk(_children(folder), {folder.resolve()}))
    data = [file for file in files if format_of(file)]
    if not data:
        return bool(files)  # They may be Arrow shards, or images in a folder for each class.
    if any(file.parent == folder for file in data):
        return False
    card = folder / "README.md"
    has_card = card.is_file() and re.search(rb"^(configs|dataset_info):", card.read_bytes(), re.MULTILINE)
    is_image_folder = all(file.stem == "metadata" for file in data)
    return bool(has_card or is_image_folder)


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `datasets` wrote the folder with `save_to_disk`."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error}") from error


def _walk(paths: list[Path], seen: set[Path]) -> Iterator[Path]:
    """Yield each file among or under `paths` once, although `**` matches a folder and its files, and links may loop."""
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


def listed(paths: Sequence[Path], most: int = 5) -> str:
    """Name the first `most` paths for a message, and count the rest."""
    more = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + more
