"""Turns a typed Python function into a tool."""

import inspect
import json
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from transformers.utils.chat_template_utils import parse_google_format_docstring

from rlcore import ToolResult, UsageError
from rlcore_algos.calling import call


class BaseTool:
    """Implements the Tool contract with defaults. A subclass adds `schemas` and `execute`."""

    max_concurrency: int | None = None  # Further calls wait, and their time limit starts when they run.
    gives_rewards = True  # If none of an agent's tools gives rewards, the run needs reward.function.

    async def create(self, **kwargs: Any) -> Any:
        """Return the state that one episode's calls get. By default there is none."""
        return None

    async def release(self, state: Any, **kwargs: Any) -> float | None:
        """Free an episode's state, and return a reward for the episode or None."""
        return None

    async def close(self) -> None:
        """Free what all episodes share, when the run ends."""


class FunctionTool(BaseTool):
    """Offers a function as a tool. The model does not see keyword-only parameters, which `tools_kwargs` fills."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        inner: Any = function.func if isinstance(function, partial) else function
        self._function = function
        self._name = name or getattr(inner, "__name__", type(inner).__name__)
        self._description, self._notes, _ = parse_google_format_docstring(inspect.getdoc(inner) or "")
        try:
            self._signature = inspect.signature(function, eval_str=True)
        except (NameError, ValueError) as error:
            raise UsageError(f"The signature of the tool {self._name} cannot be read: {error}.") from error
        returned = self._signature.return_annotation
        self.gives_rewards = bool({returned, *typing.get_args(returned)} & {ToolResult, Any, inspect.Signature.empty})
        parameters = self._signature.parameters.values()
        self._shown = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        self._hidden = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}

    async def schemas(self) -> list[dict[str, Any]]:
        """Build the function's JSON schema from its type hints and its docstring."""
        try:
            parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        except pydantic.PydanticUserError as error:
            cause = error.message.split(". ")[0]
            raise UsageError(f"The tool {self._name} must take what JSON can hold: {cause}.") from error
        del parameters["title"], parameters["additionalProperties"]
        parameters = {"type": parameters.pop("type"), **parameters}
        function = {"name": self._name, "description": self._description or "", "parameters": parameters}
        return [{"type": "function", "function": function}]

    async def create(self, **kwargs: Any) -> Any:
        """Keep the row's create_kwargs as the episode's state."""
        return kwargs

    async def execute(self, state: Any, name: str, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        """Validate the model's arguments against the signature, and call the function."""
        try:
            values = vars(self._arguments.model_validate(arguments)).values()
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise InvalidArguments("; ".join(faults)) from None
        hidden = {key: value for key, value in (state | kwargs).items() if key in self._hidden}
        return as_result(await call(self._function, *values, **hidden))

    @cached_property
    def _arguments(self) -> type[pydantic.BaseModel]:
        fields: dict[str, Any] = {}
        for index, each in enumerate(self._shown):  # The fields use aliases, since pydantic reserves some names.
            if each.annotation is each.empty:
                raise UsageError(f"The tool {self._name} has no type for {each.name}. Annotate it, as in `x: int`.")
            note: dict[str, Any] = {"description": text} if (text := (self._notes or {}).get(each.name)) else {}
            hint = Annotated[each.annotation, pydantic.Field(alias=each.name, **note)]  # type: ignore[name-defined]
            fields[f"field{index}"] = (hint, ... if each.default is each.empty else each.default)
        return pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)


class InvalidArguments(ValueError):
    """The model's arguments do not fit the tool's signature."""


def as_result(value: Any) -> ToolResult:
    """Convert whatever a tool returns into text and images. Dicts and lists become JSON."""
    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str):
        return ToolResult(value or "")
    if _is_image(value):
        return ToolResult(images=[value])
    if isinstance(value, pydantic.BaseModel):
        return ToolResult(value.model_dump_json())
    images: list[Any] = []

    def spelled(item: Any) -> str:
        if not _is_image(item):
            return str(item)
        images.append(item)
        return f"[image {len(images)}]"

    is_data = isinstance(value, dict | list | tuple)
    return ToolResult(json.dumps(value, ensure_ascii=False, default=spelled) if is_data else str(value), images)


def _is_image(value: Any) -> bool:
    """Recognise a PIL image, an array of pixels, or the contents of a PNG or JPEG file."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)
    is_file = isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8\xff"))
    return is_file or type(value).__module__.startswith("PIL.")


class _Untitled(GenerateJsonSchema):
    """Leaves titles out of a schema, since they would only repeat the names in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
