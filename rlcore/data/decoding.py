"""Turns a data file into bytes, and bytes into text."""

import logging
import re
from pathlib import Path

from rlcore.errors import UsageError

log = logging.getLogger("rlcore")

COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Windows-1252 accepts nearly any bytes. These do not occur in Western text: UTF-8's accents, punctuation, byte
# order mark and emoji, and the runs of high bytes that make up words in other scripts.
_NOT_WESTERN = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xef\xbb\xbf|\xf0\x9f|[\x80-\xff]{3}[\xc0-\xff]")


def is_compressed(path: Path) -> bool:
    """Return whether the file's name ends in the suffix of a compression format."""
    return path.suffix.lower() in COMPRESSIONS


def read_bytes(path: Path) -> bytes:
    """Return the file's contents, decompressed if its name says so."""
    from fsspec.implementations.local import LocalFileSystem

    try:
        with LocalFileSystem().open(str(path.absolute()), compression="infer") as file:
            return file.read()
    except Exception as error:  # each codec has its own exception
        remedy = " Download or compress it again." if is_compressed(path) else ""
        raise UsageError(f"{path} cannot be read: {error}.{remedy}") from error


def read_text(path: Path) -> str:
    """Return the file's text, with every line ending turned into a newline."""
    from charset_normalizer import from_bytes

    data = read_bytes(path)
    # A sample of one byte turns off the ranking by language statistics, which misreads short files, even valid UTF-8.
    # The first encoding that decodes the whole file then wins.
    match = from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, preemptive_behaviour=False).best()
    if match is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    text = str(match)
    if "\0" in text:
        raise UsageError(
            f"{path} holds null bytes, as UTF-16 without a byte order mark and binary files do. "
            "Save it as UTF-8, or name it for what it holds."
        )
    if match.encoding == "cp1252":
        if foreign := _NOT_WESTERN.search(data):
            line = data.count(b"\n", 0, foreign.start()) + 1
            raise UsageError(
                f"{path} is not UTF-8 throughout, and line {line} is not Windows-1252 text. "
                "It has another encoding, or a mix of two. Save it as UTF-8."
            )
        log.info("%s is not UTF-8, and is read as Windows-1252.", path)
    return text.replace("\r\n", "\n").replace("\r", "\n")
