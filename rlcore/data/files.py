"""Reads the rows of one file, as people and programs save them."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlcore.errors import UsageError

Located = tuple[str, Any]  # where a row is, and the row

_MOST_LEVELS = 100  # of nesting
_MOST_CHARACTERS = 2**28  # of a row

_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_file(path: Path) -> Iterator[Located]:
    if path.suffix.lower() not in READERS:
        raise UsageError(f"{path} is of no known format. Name it for what it holds: {', '.join(READERS)}.")
    try:
        yield from READERS[path.suffix.lower()](path)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MOST_LEVELS):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def without_borrowed_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives a nested object every key that any row has, as null. A chat template would render those."""
    rendered = [column for column, value in row.items() if isinstance(value, list) or column == "chat_template_kwargs"]
    return row | {column: _without_nulls(row[column]) for column in rendered}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet(path: Path) -> Iterator[Located]:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", without_borrowed_nulls(row)
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a readable parquet file. Write it again: {error}") from error


def _text(path: Path) -> str:
    data = path.read_bytes()
    encoding = next((name for mark, name in _ENCODINGS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{path} holds null bytes, as UTF-16 without a byte order mark does. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        parsed = json.loads(text.lstrip("\ufeff"))
        if text.count("[") + text.count("{") > _MOST_LEVELS and _is_too_deep(parsed):
            raise RecursionError
        return parsed
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise UsageError(f"{where} is not valid JSON ({error.msg}, column {error.colno}). Correct it.") from None
    except RecursionError:
        raise UsageError(
            f"{path}, line {first_line} is nested too deeply, above {_MOST_LEVELS} levels. Flatten it."
        ) from None
    except ValueError:
        raise UsageError(f"{path}, line {first_line} has too long a number. Put it in quotes.") from None


def _json(path: Path) -> Iterator[Located]:
    """An array of rows or a row a line, whichever the file holds: names do not tell them apart reliably."""
    text = _text(path)
    if re.match(r"\s*\[", text):
        for number, row in enumerate(_parse_json(text, path, 1), 1):
            yield f"{path}, item {number}", row
    elif re.match(r"\s*\{\s*\n", text):
        raise UsageError(f"{path} holds an object over several lines. Write a row a line, or an array of rows.")
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if len(line) > _MOST_CHARACTERS:
                raise UsageError(f"{path}, line {number} has above {_MOST_CHARACTERS:,} characters. Shorten that row.")
            if line.strip():
                yield f"{path}, line {number}", _parse_json(line, path, number)


def _csv(path: Path) -> Iterator[Located]:
    text = _text(path)
    if hint := re.match(r"sep=(.)\n", text):  # Excel's
        text = "\n" + text[hint.end() :]
    csv.field_size_limit(_MOST_CHARACTERS)
    records = _records(text, hint[1] if hint else _delimiter(text, path), path)
    line, header = next(records, (1, []))
    header = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UsageError(f"{path}, line {line} names the column {repeated[0]!r} twice. Rename one.")
    for number, cells in records:
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{path}, line {number} has {len(cells)} cells, but the header on line {line} has {len(header)}. "
                "Start the file with its header, and put cells that hold the separator in double quotes."
            )
        if [cell.strip() for cell in cells] != header:  # files that were joined repeat it
            yield f"{path}, line {number}", {k: cell or None for k, cell in zip(header, cells, strict=False) if k}


def _delimiter(text: str, path: Path) -> str:
    header = next((line for line in text[:65536].split("\n") if line.strip()), "")
    return max("\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|", key=header.count)


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not blank, each with its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line} is not valid CSV ({error}). Check its quotes.") from None


READERS: dict[str, Callable[[Path], Iterator[Located]]] = {
    ".parquet": _parquet,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
}
