"""The types that an option can have: how pydantic checks each, and how messages and the manual describe it."""

import functools
import math
import operator
import types
import typing
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval
from pydantic import BeforeValidator, ConfigDict, StrictBool, TypeAdapter

Count = Annotated[int, Interval(ge=1)]
Whole = Annotated[int, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Text = Annotated[str, "verbatim"]  # prose or a template, in which ${...} is no interpolation

_UNIONS = (types.UnionType, typing.Union)
_LISTS = (list, tuple, Sequence)
_WORDS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
    dict: "a mapping",
    Path: "a path",
    Any: "anything",
}


def convert(value: Any, hint: Any) -> Any:
    """Return the value as that type, or raise ValueError."""
    return _adapter(hint).validate_python([value])[0]


def choices_of(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the type alone."""
    return typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else (hint,)


def describe(hint: Any) -> str:
    """Return the values of a type in words, as in "a whole number of 1 or more"."""
    origin = _origin(hint)
    args = typing.get_args(hint)
    if origin in _UNIONS:
        return " or ".join(map(describe, args))
    if origin is Annotated:
        return " ".join([describe(args[0]), *(_describe_range(each) for each in args if isinstance(each, Interval))])
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin in _LISTS and args:
        size = f"{len(args)} items" if origin is tuple and args[-1] is not ... else "items"
        return f"a list of {size}, each {describe(args[0])}"
    return _WORDS.get(origin, f"a {getattr(origin, '__name__', origin)}")


def _describe_range(bounds: Interval) -> str:
    if bounds.ge is not None and bounds.le is not None:
        return f"from {bounds.ge} to {bounds.le}"
    phrases = {"of {} or more": bounds.ge, "above {}": bounds.gt, "of at most {}": bounds.le, "below {}": bounds.lt}
    return " and ".join(phrase.format(bound) for phrase, bound in phrases.items() if bound is not None)


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[list[Any]]:
    """The list around the type lets the config apply to a dataclass too."""
    in_list: Any = types.GenericAlias(list, _as_people_type(hint))
    return TypeAdapter(in_list, config=ConfigDict(arbitrary_types_allowed=True))


def _as_people_type(hint: Any) -> Any:
    """Return the type with rlcore's rules: true is no number, a path is text, and one item is a list of one."""
    origin = _origin(hint)
    args = typing.get_args(hint)
    if origin in _UNIONS:
        lists_last = sorted(args, key=lambda choice: _origin(choice) in _LISTS)
        return functools.reduce(operator.or_, map(_as_people_type, lists_last))
    if origin is Annotated:
        return Annotated[_as_people_type(args[0]), *args[1:]]
    if args and origin in (*_LISTS, dict):
        hint = origin[tuple(map(_as_people_type, args))]
    if origin in _LISTS:
        return Annotated[hint, BeforeValidator(_as_list)]
    return _SCALARS.get(hint, hint)


def _origin(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _as_number(value: Any) -> Any:
    number = float(value) if isinstance(value, str) and not value.isdecimal() else value
    if isinstance(number, bool) or (isinstance(number, float) and math.isnan(number)):
        raise ValueError("This is not a number.")
    return number


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


_SCALARS: dict[Any, Any] = {
    bool: StrictBool,
    int: Annotated[int, BeforeValidator(_as_number)],
    float: Annotated[float, BeforeValidator(_as_number)],
    str: Annotated[str, BeforeValidator(lambda value: fspath(value) if isinstance(value, PathLike) else value)],
}
