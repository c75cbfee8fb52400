"""Gives a tool call's arguments the types that the tool's JSON schema asks for."""

import ast
import json
import re
from contextlib import suppress
from itertools import product
from typing import Any

# One way to satisfy a schema: plain schemas that all apply. An empty list allows any value.
_Alternative = list[dict[str, Any]]

_TYPE_NAMES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_JSON_TYPES = {name for names in _TYPE_NAMES.values() for name in names}
_LEADING_ZEROS = re.compile(r"^([+-]?)0+(?=\d)")


class Unquoted(str):
    """An argument in a format that does not quote strings, so that only the schema tells "7" from 7."""


def typed_arguments(arguments: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """Convert each argument that the schema does not allow as it is. One that fits no type is left for the tool."""
    schema = _Schema(parameters)
    return schema.typed_object(arguments, schema.alternatives(parameters))


class _Schema:
    def __init__(self, root: Any) -> None:
        self._root = root

    def alternatives(self, schema: Any, references: tuple[str, ...] = ()) -> list[_Alternative]:
        """Expand $ref, allOf, anyOf and oneOf. `references` are those being expanded, so that a cycle ends."""
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        factors = [[[schema]]]
        if isinstance(reference := schema.get("$ref"), str):
            if reference in references:
                return []
            factors.append(self.alternatives(self._target(reference), (*references, reference)))
        factors += [self.alternatives(part, references) for part in schema.get("allOf") or ()]
        for choices in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
            factors.append([each for choice in choices for each in self.alternatives(choice, references)])
        nullable = [[_NULL]] if schema.get("nullable") is True else []  # OpenAPI's and transformers' Optional
        return _combined(factors) + nullable

    def typed(self, value: Any, alternatives: list[_Alternative]) -> Any:
        for reading in _readings(value, alternatives):
            if fitting := [each for each in alternatives if _allows(each, reading)]:
                if isinstance(reading, dict):
                    return self.typed_object(reading, fitting)
                if isinstance(reading, list):
                    return [self.typed(item, self._inside(fitting, index)) for index, item in enumerate(reading)]
                return reading
        return str(value) if isinstance(value, Unquoted) else value

    def typed_object(self, value: dict[str, Any], alternatives: list[_Alternative]) -> dict[str, Any]:
        if len(alternatives) > 1:
            alternatives = [each for each in alternatives if self._describes(each, value)] or alternatives
        return {key: self.typed(item, self._inside(alternatives, key)) for key, item in value.items()}

    def _describes(self, alternative: _Alternative, value: dict[str, Any]) -> bool:
        """Tell the objects of a union apart, by their required keys and by tags such as {"kind": "circle"}."""
        required = [part["required"] for part in alternative if isinstance(part.get("required"), list)]
        if any(key not in value for keys in required for key in keys):
            return False
        for key, item in value.items():
            inside = self._inside([alternative], key)
            if not any(_allows(each, reading) for reading in _readings(item, inside) for each in inside):
                return False
        return True

    def _inside(self, alternatives: list[_Alternative], key: str | int) -> list[_Alternative]:
        """Return the alternatives for an object's property or an array's item."""
        found: dict[tuple[int, ...], _Alternative] = {}  # A recursive schema would multiply any repeats.
        for alternative in alternatives:
            for each in _combined([self.alternatives(_child(part, key)) for part in alternative]):
                found[tuple(map(id, each))] = each
        return list(found.values())

    def _target(self, reference: str) -> Any:
        """Resolve a $ref. One that leads nowhere or outside this schema gives None, which allows any value."""
        document, *path = reference.split("/")
        target = self._root if document == "#" else None
        with suppress(LookupError, TypeError, ValueError):
            for step in path:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]  # type: ignore[index]
            return target
        return None


_NULL = {"type": "null"}


def _combined(factors: list[list[_Alternative]]) -> list[_Alternative]:
    return [list({id(part): part for each in chosen for part in each}.values()) for chosen in product(*factors)]


def _child(schema: dict[str, Any], key: str | int) -> Any:
    if isinstance(key, int):
        first = schema.get("prefixItems", schema.get("items"))
        return first[key] if isinstance(first, list) and key < len(first) else schema.get("items")
    if key in (properties := schema.get("properties") or {}):
        return properties[key]
    for pattern, child in (schema.get("patternProperties") or {}).items():
        with suppress(re.error):
            if re.search(pattern, key):
                return child
    return schema.get("additionalProperties")


def _types(schema: dict[str, Any]) -> set[str]:
    stated = schema.get("type")
    return _JSON_TYPES & set(map(str, stated if isinstance(stated, list) else [stated]))


def _allows(alternative: _Alternative, value: Any) -> bool:
    """Check a value against type, enum and const. Limits such as `minimum` are for the tool to check."""
    for part in alternative:
        if (types := _types(part)) and types.isdisjoint(_TYPE_NAMES[type(value)]):
            return False
        listed = [part["const"]] if "const" in part else part.get("enum")
        if listed and not any(each == value and isinstance(each, bool) == isinstance(value, bool) for each in listed):
            return False
    return True


def _readings(value: Any, alternatives: list[_Alternative]) -> list[Any]:
    """Return the values that the model may have meant, with the most likely first."""
    if type(value) is int:
        return [value, str(value)]
    if isinstance(value, float) and value.is_integer():
        return [value, int(value)]
    if not isinstance(value, str):
        return [value]
    text = str(value)
    literals = _literals(text.strip())
    converted = _literals(_LEADING_ZEROS.sub(r"\1", text.strip()))
    converted += [int(each) for each in converted if isinstance(each, float) and each.is_integer()]
    if not isinstance(value, Unquoted):
        return [text, *converted]
    is_typed = any(_types(part) or "enum" in part or "const" in part for each in alternatives for part in each)
    if not is_typed or any(each is None or isinstance(each, list | dict) for each in literals):
        return [*literals, text]
    return [text, *converted]


def _literals(text: str) -> list[Any]:
    """Return a list of the one value that the text spells in JSON or in Python, or an empty list if it spells none."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [json.loads(json.dumps(read(text), allow_nan=False))]
    return []
