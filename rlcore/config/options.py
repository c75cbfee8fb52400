"""Builds a dataclass from untyped settings, with an error that names the key at fault."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlcore.errors import UsageError
from rlcore.runtime.redaction import hidden, is_redacted


class Bound(NamedTuple):
    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Bound("of 1 or more", lambda x: x >= 1)]
Whole = Annotated[int, Bound("of 0 or more", lambda x: x >= 0)]
Positive = Annotated[float, Bound("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Bound("of 0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Bound("from 0 to 1", lambda x: 0 <= x <= 1)]
Text = Annotated[str, "verbatim"]  # prose or a template, in which ${...} is no interpolation

_UNIONS = (types.UnionType, typing.Union)
_WORDS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
}
_WORDS |= {dict: "a mapping", Path: "a path", Any: "anything"}


class Spelled(str):
    """A value from the command line, which is read only once the type of its key is known."""

    def parse(self, as_text: bool = False) -> Any:
        """As JSON, which can spell a newline, or by Hydra's grammar. Unquoted text is taken as typed."""
        if self.startswith('"') or (self.startswith("[") and not as_text):
            with suppress(ValueError):
                return json.loads(self)
        try:
            override = OverridesParser.create().parse_override(f"key={self}")
        except HydraException:
            if not as_text and self.startswith("[") and self.endswith("]"):
                raise UsageError(f'{self} cannot be read as a list. Quote its items, as in ["a", "b"].') from None
            return str(self)
        if override.is_sweep_override():
            return str(self)
        value = override.value()
        if value is None or self.startswith(("'", '"')):
            return value
        return str(self) if as_text or isinstance(value, str) else value


def option_names(cls: type) -> list[str]:
    return [field.name for field in _options(cls)]


def described_options(cls: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Each with the values that it takes, in words."""
    return [(field, _words(_hints(cls)[field.name])) for field in _options(cls)]


def is_verbatim(cls: type, name: str) -> bool:
    return Text in _choices(_hints(cls)[name])


def build(cls: Any, values: Mapping[str, Any], section: str, interpolate: Callable[[str, str], Any]) -> Any:
    """An instance of `cls`. Keys that are not its options are the caller's to refuse."""
    options = {}
    hints = _hints(cls)
    for field in _options(cls):
        key, hint = f"{section}.{field.name}", hints[field.name]
        if field.name in values:
            as_text = all(choice in (str, Text, Path, types.NoneType) for choice in _choices(hint))
            value = _read(values[field.name], as_text)
            value = value if is_verbatim(cls, field.name) else _interpolated(value, key, interpolate)
            if is_redacted(value):
                raise UsageError(f"{key} held a secret, which was not stored. Give it again.")
            try:
                options[field.name] = _convert(value, hint)
            except ValueError:
                raise UsageError(f"{key} must be {_words(hint)}, not {hidden(field.name, value)!r}.") from None
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{key} is required. Set it in the recipe, or add {key}=... to the command.")
    try:
        return cls(**options)
    except ValueError as error:  # from the dataclass's own __post_init__
        raise UsageError(f"{section}: {error}") from error


def _options(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init] if dataclasses.is_dataclass(cls) else []


def _hints(cls: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise UsageError(f"{cls.__name__}'s annotations cannot be read: {error}. Import it.") from error


def _choices(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else (hint,)


def _read(value: Any, as_text: bool = False) -> Any:
    if isinstance(value, Spelled):
        return value.parse(as_text)
    return {key: _read(item) for key, item in value.items()} if type(value) is dict else value


def _interpolated(value: Any, key: str, interpolate: Callable[[str, str], Any]) -> Any:
    if isinstance(value, str) and "${" in value:
        return interpolate(value, key)
    if type(value) is list:  # mappings in a list may be rows of data, so they stay as they are
        return [item if type(item) is dict else _interpolated(item, key, interpolate) for item in value]
    return value


def _convert(value: Any, hint: Any) -> Any:
    """`value` as a `hint`, or ValueError."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in _UNIONS:
        for choice in sorted(args, key=lambda choice: choice is not type(value)):
            try:
                return _convert(value, choice)
            except ValueError:
                continue
    elif origin is Annotated:
        value = _convert(value, args[0])
        if all(bound.holds(value) for bound in args[1:] if isinstance(bound, Bound)):
            return value
    elif origin is Literal:
        if value in args:
            return value
    elif origin in (int, float):
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            number = value if isinstance(value, int) else float(value)
            if not math.isnan(number) and (origin is float or number % 1 == 0):
                return origin(number)
    elif origin in (str, Path):
        if isinstance(value, str | PathLike):
            return origin(fspath(value))
    elif origin in (list, tuple):
        if value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            fixed = origin is tuple and args and args[-1] is not ...
            hints = args if fixed else [args[0] if args else Any] * len(items)
            return origin(_convert(item, hint) for item, hint in zip(items, hints, strict=True))
    elif origin is dict:
        if isinstance(value, Mapping):
            return {key: _convert(item, args[1] if args else Any) for key, item in value.items()}
    elif origin is Any or not isinstance(origin, type) or isinstance(value, origin):
        return value
    raise ValueError


def _words(hint: Any) -> str:
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in _UNIONS:
        return " or ".join(map(_words, args))
    if origin is Annotated:
        return " ".join([_words(args[0]), *(bound.words for bound in args[1:] if isinstance(bound, Bound))])
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin in (list, tuple) and args:
        size = f"{len(args)} items" if origin is tuple and args[-1] is not ... else "items"
        return f"a list of {size}, each {_words(args[0])}"
    return _WORDS.get(origin, f"a {getattr(origin, '__name__', origin)}")
