import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from stage import Stage

from rlcore.model.chat.arguments import Unquoted, typed_arguments

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {
    "Code": STRING,
    "Count": INTEGER,
    "a/b": INTEGER,
    "Tree": {"type": "object", "properties": {"n": INTEGER, "kids": {"items": {"$ref": "#/$defs/Tree"}}}},
}


def tagged(kind, value):
    return {"type": "object", "properties": {"kind": {"const": kind}, "v": value}, "required": ["kind"]}


SHAPES = {"oneOf": [tagged("count", INTEGER), tagged("code", STRING)]}


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (STRING, Unquoted("007"), "007"),
        (STRING, Unquoted("null"), "null"),
        (STRING, Unquoted(' {"a": 1}\n'), ' {"a": 1}\n'),
        (STRING, 7, "7"),
        (INTEGER, Unquoted("007"), 7),
        (INTEGER, "-007", -7),
        (INTEGER, 7.0, 7),
        ({"type": "number"}, Unquoted("0.50"), 0.5),
        ({"type": "boolean"}, Unquoted("False"), False),
        ({"$ref": "#/$defs/Code"}, Unquoted("7"), "7"),
        ({"$ref": "#/$defs/Count"}, "007", 7),
        ({"$ref": "#/$defs/a~1b"}, "7", 7),
        ({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/Count"}]}, Unquoted("7"), 7),
        ({"anyOf": [{"$ref": "#/$defs/Code"}, NULL]}, Unquoted("1.10"), "1.10"),
        ({"anyOf": [STRING, NULL]}, Unquoted("None"), None),
        ({"anyOf": [STRING, NULL]}, "null", "null"),
        ({"type": ["integer", "string"]}, Unquoted("007"), "007"),
        ({"type": ["integer", "string"]}, 7, 7),
        ({"type": ["string", "array"]}, Unquoted('["a"]'), ["a"]),
        ({"enum": ["1", "2"]}, Unquoted("1"), "1"),
        ({"enum": ["auto", 1]}, Unquoted("1"), 1),
        ({"const": "true"}, Unquoted("true"), "true"),
        ({"type": "array", "items": INTEGER}, Unquoted('["007", 8]'), [7, 8]),
        ({"prefixItems": [STRING], "items": INTEGER}, ["007", "007"], ["007", 7]),
        ({"type": "object", "additionalProperties": INTEGER}, '{"a": "7"}', {"a": 7}),
        ({"patternProperties": {"^n": INTEGER}}, {"n1": "7", "s": "7"}, {"n1": 7, "s": "7"}),
        ({"$ref": "#/$defs/Tree"}, Unquoted("{'kids': [{'n': '1'}]}"), {"kids": [{"n": 1}]}),
        (SHAPES, {"kind": "code", "v": "007"}, {"kind": "code", "v": "007"}),
        (SHAPES, {"kind": "count", "v": "007"}, {"kind": "count", "v": 7}),
        ({}, Unquoted("7"), 7),
        ({}, Unquoted("007"), "007"),
        ({}, Unquoted("NaN"), "NaN"),
        ({}, "7", "7"),
    ],
)
def test_a_value_gets_a_type_that_the_schema_allows(schema, given, expected):
    parameters = {"type": "object", "properties": {"x": schema}, "$defs": DEFINITIONS}
    typed = typed_arguments({"x": given}, parameters)
    jsonschema.validate(typed, parameters)
    assert json.dumps(typed["x"]) == json.dumps(expected) and type(typed["x"]) is type(expected)


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (INTEGER, "often", "often"),
        (INTEGER, "true", "true"),
        (INTEGER, "7.5", "7.5"),
        (STRING | {"nullable": True}, "null", None),
        ({"$ref": "#/properties/x"}, "7", "7"),
        ({"$ref": "#/$defs/Missing"}, "7", 7),
    ],
)
def test_values_and_schemas_that_are_not_valid(schema, given, expected):
    assert typed_arguments({"x": Unquoted(given)}, {"properties": {"x": schema}}) == {"x": expected}


class Address(pydantic.BaseModel):
    zip: str
    floor: int | None = None


def test_a_functions_annotations_type_a_format_without_quotes():
    def send(to: Address, level: Literal["1", 2], speed: Literal["1", 2], code: str | None) -> str:
        return repr((to, level, speed, code))

    values = {"to": '{"zip": 12, "floor": "03"}', "level": "1", "speed": "2", "code": "007"}
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    played = Stage({"name": "tool", "tools": [send]}, "qwen3_coder")
    episode = played.play(f"<tool_call>\n<function=send>\n{pairs}</function>\n</tool_call>", "Done")
    assert episode.messages[2]["content"] == "(Address(zip='12', floor=3), '1', 2, '007')"
