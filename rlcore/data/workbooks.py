"""Reads the cells of an .xlsx workbook as text."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlcore.data.decoding import read_bytes
from rlcore.errors import UsageError

_EXACT_DIGITS = 15  # Excel keeps this many digits of a number.


def sheet_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows of the workbook's only sheet that are not blank, each with its row number."""
    from openpyxl import load_workbook

    data = read_bytes(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # The warnings are about styles and extensions, not cells.
            results = load_workbook(io.BytesIO(data), data_only=True)
            formulas = load_workbook(io.BytesIO(data))
        # Programs that write formulas without computing them store 0 as the result, and ask for a recalculation.
        is_uncalculated = b'fullCalcOnLoad="1"' in zipfile.ZipFile(io.BytesIO(data)).read("xl/workbook.xml")
    except Exception as error:  # The zip, XML and workbook layers each have their own exceptions.
        raise UsageError(f"{path} is not a readable .xlsx file. Save it again, without a password: {error}") from error
    sheets = [sheet for sheet in formulas.worksheets if any(value is not None for row in sheet.values for value in row)]
    if len(sheets) > 1:
        names = ", ".join(repr(sheet.title) for sheet in sheets)
        raise UsageError(f"{path} has data on several sheets: {names}. Save the one to read as a file of its own.")
    if not sheets:
        return
    sheet = sheets[0]
    if merged := sheet.merged_cells.sorted():
        raise UsageError(f"{path} has the merged cells {merged[0]}. Unmerge them, and start the sheet with its header.")
    for number, row in enumerate(results[sheet.title].iter_rows(), 1):
        cells = []
        for cell in row:
            where = f"{path}, cell {cell.coordinate}"
            has_no_result = cell.data_type == "n" and (cell.value is None or (is_uncalculated and cell.value == 0))
            if has_no_result and sheet[cell.coordinate].data_type == "f":
                raise UsageError(
                    f"{where} is a formula with no stored result. Open the file in a spreadsheet program, "
                    "recalculate it and save it, or store the cell as text."
                )
            cells.append(_cell_text(cell, where))
        if any(cell.strip() for cell in cells):
            yield number, cells


def _cell_text(cell: Any, where: str) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        raise UsageError(f"{where} holds the error {value}. Correct its formula, or store the cell as text.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format, where)
    # Excel turns a typed 1/2, 3-4 or 1:2 into a date or a time, which it shows without a year or without a day.
    if not (isinstance(value, datetime.datetime) and {"y", "d"} <= set(cell.number_format.lower())):
        raise UsageError(
            f"{where} is a time or part of a date ({value}), which Excel makes of text such as 1/2 or 3:4. "
            "Format the cell as text, and type it again."
        )
    return str(value).removesuffix(" 00:00:00")


def _number_text(value: float, number_format: str, where: str) -> str:
    if abs(value) >= 10**_EXACT_DIGITS:
        raise UsageError(
            f"{where} is a number of more than {_EXACT_DIGITS} digits, and Excel drops the rest. "
            "Format the cell as text, and type it again."
        )
    if number_format.endswith("%"):
        return f"{value * 100:.{_EXACT_DIGITS}g}%"
    text = f"{value:.{_EXACT_DIGITS}g}"
    if re.fullmatch("0+", number_format):  # 007
        return text.zfill(len(number_format))
    return text
