"""Sorts the keys of a message into training flags, metadata, and content that must reach the model."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rlcore.data.words import name_words, strings_in
from rlcore.episodes import Message

# A turn is context only if one of these is 0 or false.
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable")
_LABELS = ("label", "kto_tag")
TRAINING_FLAGS = (*_WEIGHTS, *_LABELS, "masked")

_STANDARD_KEYS = {"role", "content", "tool_calls", "weight", "reasoning_content", "reasoning", "thinking"}
# Any other key with such a word may be a flag too, and its name does not say which value means "train".
_FLAG_WORD = re.compile(r"loss|mask(ed)?|(un)?train(ed|ing|able)?|learn|ignore|skip")
_METADATA_WORD = re.compile(
    r"(uu|u)?ids?|identifier|index|name|author|type|status|time|timestamp|date|at|created|lang|language|country|state"
    r"|ip|headers?|model|source|category|tags?|labels|score|rating|reason|meta|metadata|usage|logprobs|annotations"
    r"|control|signature|fingerprint"
)
_GOOD = {"true", "1", "good", "desirable", "chosen"}
_BAD = {"false", "0", "-1", "bad", "undesirable", "rejected"}


def verdict(label: Any) -> bool | None:
    """Return True for a label that means "good", False for one that means "bad", and None for any other."""
    text = str(label).strip().lower().removesuffix(".0")
    return text in _GOOD if text in _GOOD | _BAD else None


def is_trained(fields: Mapping[str, Any], column: str) -> bool:
    """Return whether an assistant message's flags let it be trained on. Raise ValueError for a fractional weight."""
    weights = [key for key in _WEIGHTS if key in fields]
    if unsupported := [key for key in weights if verdict(fields[key]) is None]:
        key = unsupported[0]
        raise ValueError(f"a message in {column} has the {key} {fields[key]!r:.40}, and only 0 and 1 are supported")
    if verdict(fields.get("masked")):
        return False
    return all(verdict(fields.get(key)) is not False for key in (*weights, *_LABELS))


def content_keys(fields: Mapping[str, Any], known: Collection[str] = _STANDARD_KEYS) -> list[str]:
    """Return the keys, other than the `known` ones, that hold text and are not named like metadata."""
    return [key for key in fields if key not in known and not is_metadata(key) and any(strings_in(fields[key]))]


def is_metadata(key: Any) -> bool:
    """Return whether a key's last word, as in `tool_call_id` or `created_at`, says that it only describes its owner."""
    words = name_words(str(key))
    return bool(words and _METADATA_WORD.fullmatch(words[-1]))


def refuse_unread_keys(messages: Sequence[Message], chat_template: Any) -> None:
    """Raise ValueError if a message has content or a training flag under a key that nothing reads."""
    for number, message in enumerate(messages, 1):
        if message.keys() <= _STANDARD_KEYS:
            continue
        if message["role"] == "assistant" and (flags := list(filter(_may_be_flag, message))):
            raise ValueError(
                f"message {number} has the key {flags[0]}, which may say whether it is trained. Give untrained turns "
                f"`weight: 0`, and remove the key or set data.ignore_columns=[{flags[0]}]"
            )
        if unread := [key for key in content_keys(message) if not _is_read_by(str(chat_template), key)]:
            raise ValueError(
                f"message {number} has the key {unread[0]}, which the chat template does not render. Move its text to "
                f"content, reasoning_content, tool_calls or the row's tools, or set data.ignore_columns=[{unread[0]}]"
            )


def _may_be_flag(key: Any) -> bool:
    return any(map(_FLAG_WORD.fullmatch, name_words(str(key))))


def _is_read_by(template: str, key: Any) -> bool:
    name = re.escape(str(key))
    return bool(re.search(rf"""\.{name}\b|['"]{name}['"]""", template))
