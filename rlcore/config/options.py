"""Builds a dataclass from untyped settings, with an error that names the key at fault."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlcore.config.option_types import Text, choices_of, convert, describe
from rlcore.errors import UsageError, suggest
from rlcore.runtime.redaction import hidden, is_redacted

Interpolate = Callable[[str, str], Any]  # resolves the ${...} in a text, whose key is the second argument


class Spelled(str):
    """A value from the command line, which is read only once the type of its key is known."""

    def parse(self, as_text: bool = False) -> Any:
        """Read it as JSON, which can spell a newline, or by Hydra's grammar. Unquoted text is taken as typed."""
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
    """Return the names of a class's options, which are the dataclass fields that its constructor takes."""
    return [field.name for field in _options(cls)]


def described_options(cls: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Return each option with the values that it takes, in words."""
    return [(field, describe(_hints(cls)[field.name])) for field in _options(cls)]


def is_verbatim(cls: type, name: str) -> bool:
    """Return whether an option is prose or a template, in which nothing is interpolated."""
    return Text in choices_of(_hints(cls)[name])


def refuse_unknown_options(given: Mapping[str, Any], known: list[str], section: str) -> None:
    """Raise UsageError for a key that is not among the known ones, with the nearest of those."""
    if unknown := sorted(set(given) - set(known)):
        raise UsageError(f"Unknown key {section}.{unknown[0]}. {suggest(unknown[0], known)}")


def build(cls: Any, values: Mapping[str, Any], section: str, interpolate: Interpolate | None = None) -> Any:
    """Return an instance of `cls`. Keys that are not its options are the caller's to refuse."""
    options = {}
    hints = _hints(cls)
    for field in _options(cls):
        key = f"{section}.{field.name}"
        if field.name in values:
            options[field.name] = _checked(values[field.name], hints[field.name], key, interpolate)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{key} is required. Set it in the recipe, or add {key}=... to the command.")
    try:
        return cls(**options)
    except ValueError as error:  # from the dataclass's own __post_init__
        raise UsageError(f"{section}: {error}") from error


def _checked(given: Any, hint: Any, key: str, interpolate: Interpolate | None) -> Any:
    choices = choices_of(hint)
    value = _read(given, as_text=all(choice in (str, Text, Path, types.NoneType) for choice in choices))
    if interpolate and Text not in choices:
        value = _interpolated(value, key, interpolate)
    if is_redacted(value):
        raise UsageError(f"{key} held a secret, which was not stored. Give it again.")
    try:
        return convert(value, hint)
    except ValueError:
        raise UsageError(f"{key} must be {describe(hint)}, not {hidden(key.rpartition('.')[2], value)!r}.") from None


def _options(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init] if dataclasses.is_dataclass(cls) else []


@functools.lru_cache(maxsize=256)
def _hints(cls: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise UsageError(f"{cls.__name__}'s annotations cannot be read: {error}. Import it.") from error


def _read(value: Any, as_text: bool = False) -> Any:
    if isinstance(value, Spelled):
        return value.parse(as_text)
    return {key: _read(item) for key, item in value.items()} if type(value) is dict else value


def _interpolated(value: Any, key: str, interpolate: Interpolate) -> Any:
    if isinstance(value, str) and "${" in value:
        return interpolate(value, key)
    if type(value) is list:  # mappings in a list may be rows of data, so they stay as they are
        return [item if type(item) is dict else _interpolated(item, key, interpolate) for item in value]
    return value
