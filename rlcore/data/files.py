"""Reads the rows of one file, as people and programs save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlcore.data.decoding import COMPRESSIONS, is_compressed, read_bytes, read_text
from rlcore.data.workbooks import sheet_records
from rlcore.errors import UsageError

Located = tuple[str, Any]  # This is a row's place, and the row.

_MOST_LEVELS = 100  # A row may be nested this deeply.
_MOST_CHARACTERS = 2**28  # A row may be this long.

TEXT_CELL_FORMATS = (".csv", ".tsv", ".xlsx")  # These give every cell as text.


def format_of(path: Path) -> str | None:
    """Return the key in READERS for a name such as a.jsonl or a.jsonl.gz, or None if there is none."""
    suffix = Path(path.stem if is_compressed(path) else path.name).suffix.lower()
    return suffix if suffix in READERS else None


def read_file(path: Path) -> Iterator[Located]:
    """Yield each row of a data file with its place, such as "a.jsonl, line 3"."""
    if not (suffix := format_of(path)):
        raise UsageError(
            f"{path} is of no known format. Name it for what it holds: {', '.join(READERS)}, "
            f"followed by one of {', '.join(COMPRESSIONS)} if it is compressed."
        )
    try:
        yield from READERS[suffix](path)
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
    """Remove null keys from the nested objects that a chat template renders.

    Arrow gives a nested object every key that any row has, with null as the value.
    """
    rendered = [column for column, value in row.items() if isinstance(value, list) or column == "chat_template_kwargs"]
    return row | {column: _without_nulls(row[column]) for column in rendered}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet(path: Path) -> Iterator[Located]:
    import pyarrow
    from pyarrow import parquet

    source = pyarrow.BufferReader(read_bytes(path)) if is_compressed(path) else path
    try:
        rows = (row for batch in parquet.ParquetFile(source).iter_batches() for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", without_borrowed_nulls(row)
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a readable parquet file. Write it again: {error}") from error


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        parsed = json.loads(text.lstrip("\ufeff"))
        if text.count("[") + text.count("{") > _MOST_LEVELS and _is_too_deep(parsed):
            raise RecursionError
        return parsed
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise UsageError(
            f"{where} is not valid JSON ({error.msg}, column {error.colno}, near {near!r}). Correct it. "
            "JSON allows no comments, code fences, single quotes or trailing commas."
        ) from None
    except RecursionError:
        raise UsageError(
            f"{path}, line {first_line} is nested too deeply, above {_MOST_LEVELS} levels. Flatten it."
        ) from None
    except ValueError:
        raise UsageError(f"{path}, line {first_line} has too long a number. Put it in quotes.") from None


def _json(path: Path) -> Iterator[Located]:
    """Read an array of rows, or one row on each line. The content decides, since the suffix is often wrong."""
    text = read_text(path)
    if re.match(r"\s*\[", text):
        for number, row in enumerate(_parse_json(text, path, 1), 1):
            yield f"{path}, item {number}", row
    elif re.match(r"\s*\{\s*\n", text):
        raise UsageError(f"{path} holds an object over several lines. Write a row a line, or an array of rows.")
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if len(line) > _MOST_CHARACTERS:
                raise UsageError(
                    f"{path}, line {number} has more than {_MOST_CHARACTERS:,} characters. Shorten that row."
                )
            if line.strip():
                yield f"{path}, line {number}", _parse_json(line, path, number)


def _csv(path: Path) -> Iterator[Located]:
    text = read_text(path)
    if hint := re.match(r"sep=(.)\n", text):  # Excel writes this line.
        text = "\n" + text[hint.end() :]
    csv.field_size_limit(_MOST_CHARACTERS)
    return _under_header(_records(text, hint[1] if hint else _delimiter(text, path), path), path, "line")


def _xlsx(path: Path) -> Iterator[Located]:
    return _under_header(sheet_records(path), path, "row")


def _under_header(records: Iterator[tuple[int, list[str]]], path: Path, unit: str) -> Iterator[Located]:
    """Yield the rows of a table whose first record names its columns. `unit` is "line" or "row", for messages."""
    first, header = next(records, (1, []))
    header = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UsageError(f"{path}, {unit} {first} names the column {repeated[0]!r} twice. Rename one.")
    # pandas writes its index without a name, before the other columns.
    unnamed = [index for index, name in enumerate(header) if not name and any(header[:index])]
    for number, cells in records:
        where = f"{path}, {unit} {number}"
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{where} has {len(cells)} cells, but the header on {unit} {first} has {len(header)}. "
                "Start the file with its header, and put cells that hold the separator in double quotes."
            )
        if stray := [index for index in unnamed if cells[index].strip()]:
            raise UsageError(
                f"{where} has a value in column {stray[0] + 1}, which has no name in the header on {unit} {first}. "
                "Name that column, or remove any title above the header."
            )
        if [cell.strip() for cell in cells] != header:  # Concatenated files repeat the header.
            yield where, {name: cell or None for name, cell in zip(header, cells, strict=False) if name}


def _delimiter(text: str, path: Path) -> str:
    return max("\t,;|" if format_of(path) == ".tsv" else ",\t;|", key=_first_line(text).count)


def _first_line(text: str) -> str:
    return next((line for line in text[:65536].split("\n") if line.strip()), "")


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each with the number of its first line."""
    # People type a space after the separator. In a program's file it belongs to the cell, as in the completion " blue".
    is_spaced = f"{delimiter} " in _first_line(text) or bool(re.search(rf'{re.escape(delimiter)} +"[^"\n]', text))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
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
    ".xlsx": _xlsx,
}
