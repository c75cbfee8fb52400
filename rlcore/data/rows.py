"""The steps from rows to tokens that prompts, demonstrations and pairs share."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import xxhash

from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns
from rlcore.data.datasets import Dataset
from rlcore.episodes import Group, Media, Prompt
from rlcore.errors import UsageError

log = logging.getLogger("rlcore")

_ROWS_AT_A_TIME = 4096  # These are tokenised together, in parallel.

Row = TypeVar("Row")


class Kept(list[Row]):
    """The rows that a run uses, with the number that were dropped for their length."""

    dropped = 0


@dataclass
class ExampleGroup(Group):
    """A demonstration or a pair, with a `text_digest` of each episode for the check of overlap with validation."""

    text_digests: frozenset[bytes] = frozenset()


def text_digest(value: Any) -> bytes:
    """Hash text or messages such that a difference in white space alone does not change the result."""
    return xxhash.xxh3_128_digest(repr(_evenly_spaced(value)).encode())


def _evenly_spaced(value: Any) -> Any:
    if isinstance(value, str):
        return " ".join(value.split())
    if isinstance(value, list | tuple):
        return list(map(_evenly_spaced, value))
    if isinstance(value, Mapping):
        return sorted((str(key), _evenly_spaced(item)) for key, item in value.items())
    return value.key if isinstance(value, Media) else value


def in_parts(dataset: Dataset) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Yield the rows with their origins, in batches of the size that is tokenised at once."""
    located = list(zip(dataset.origins, dataset.rows, strict=True))
    return (located[start : start + _ROWS_AT_A_TIME] for start in range(0, len(located), _ROWS_AT_A_TIME))


@contextmanager
def row_errors(origin: str) -> Iterator[None]:
    """Turn a ValueError about a row into a UsageError that names the row's file and line."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{origin}: {error}. Correct or remove the row.") from None


def text_is_chat(text: str, columns: Columns, chat: Chat) -> bool:
    """Return whether a text prompt becomes a user message. Otherwise the model continues it as it is."""
    data = chat.data
    has_system_prompt = data.system_prompt is not None or bool(columns.system)
    asks_for_chat = has_system_prompt or bool(data.chat_template or data.chat_template_kwargs)
    if not columns.prompt:
        return False
    if data.prompt_format == "plain" and asks_for_chat:
        remedy = f"Set data.ignore_columns=[{columns.system}]." if columns.system else "Unset one."
        raise UsageError(f"data.prompt_format=plain leaves no place for a system prompt or a chat template. {remedy}")
    if data.prompt_format != "auto":
        return data.prompt_format == "chat"
    if not chat.tokenizer.chat_template:
        return asks_for_chat
    is_named_prompt = columns.prompt.strip().lower() == "prompt"
    if not has_system_prompt and chat.template.has_rendered(text, may_go_on=is_named_prompt):
        return False
    if is_named_prompt and not asks_for_chat:
        raise UsageError(
            f"The column {columns.prompt} holds plain text, and the model has a chat template. Set "
            "data.prompt_format=chat to send each text as a user's message, as an instruction-tuned model expects, or "
            "data.prompt_format=plain to have the model continue it."
        )
    return True


def keeps_overlong(
    prompts: list[Prompt], lengths: list[int], limit: int, data: DataConfig, what: str, key: str
) -> bool:
    """Report or refuse the rows above `limit` tokens. Return True if they are to be truncated, and False if dropped."""
    if overlong := [index for index, length in enumerate(lengths) if length > limit]:
        first = f"first {prompts[overlong[0]].origin}, with {lengths[overlong[0]]}"
        found = f"{len(overlong)} of {len(prompts)} {what} exceed {limit} tokens ({first})"
        if data.truncation == "error" or (data.truncation == "drop" and len(overlong) == len(prompts)):
            raise UsageError(f"{found}. Raise {key}, or change data.truncation (drop, left, right).")
        log.warning("%s, and are %s.", found, "dropped" if data.truncation == "drop" else "truncated")
    return data.truncation != "drop"
