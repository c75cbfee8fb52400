"""Restores the type of an answer that a CSV, TSV or .xlsx file could store only as text."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]{0,14})\.0")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# Python and JSON put commas between the items, and numpy only spaces.
_LIST_OF_STRINGS = re.compile(rf"\[\s*{_STRING}(?:(?:\s*,\s*{_STRING})*+|(?:\s+{_STRING})*+)\s*\]")


def typed_answer(value: Any) -> Any:
    """The answer as a JSON file would hold it, where the text leaves no doubt. Any other value is returned as it is.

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
