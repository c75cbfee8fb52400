"""Reads single cells: nested ones, empty ones, and answers that a CSV, TSV or .xlsx file stores as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]{0,14})\.0")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# Python and JSON put commas between the items, and numpy only spaces.
_LIST_OF_STRINGS = re.compile(rf"\[\s*{_STRING}(?:(?:\s*,\s*{_STRING})*+|(?:\s+{_STRING})*+)\s*\]")


def lookup(row: Any, key: str) -> Any:
    """Return a column's value, or None if there is none. Dots in the key lead into nested objects."""
    if key in row:
        return row[key]
    for part in key.split("."):
        row = row.get(part) if isinstance(row, Mapping) else None
    return row


def is_missing(value: Any) -> bool:
    """Return whether a value is None, or the NaN, NA or NaT with which numpy and pandas fill an empty cell."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def typed_answer(value: Any) -> Any:
    """Return the answer as a JSON file would hold it if the text leaves no doubt, and otherwise unchanged.

    pandas writes a list of accepted answers as `['a', 'b']` or `['a' 'b']`, and 42 as `42.0` in a column with a gap.
    `007`, `1.10`, `[1, 2]` and `(1,2)` stay text, since each may be the very answer.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if whole := _WHOLE_FLOAT.fullmatch(text):
        return int(whole[1])
    if _LIST_OF_STRINGS.fullmatch(text):
        with suppress(ValueError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="error"):  # an escape such as \p
            return [ast.literal_eval(item) for item in re.findall(_STRING, text)]
    return value
