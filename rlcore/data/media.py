"""Puts a row's images and videos into its messages, and keeps them whole when tokens are cut."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlcore.episodes import Media, Message
from rlcore.model.vision import IMAGE_TYPES, Vision, is_multimodal, takes_media

KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}  # The key is a part's type.
_IDLE = ("text", "index")  # Some data sets give every part these keys.
_TAG = re.compile(r"(<image>|<video>)")


def row_media(row: Mapping[str, Any], vision: Vision | None, ignored: Collection[str] = ()) -> dict[str, list[Any]]:
    """Return a row's images and videos, by kind, from the columns images and videos, or image and video."""
    row = {name: value for name, value in row.items() if name not in ignored} if ignored else row
    if not (vision and takes_media(vision.config)):
        if isinstance(images := row.get("images"), list) and images:
            if vision and is_multimodal(vision.config):
                raise ValueError(
                    f"it has images, and a model of the type {vision.config.model_type} trains only on text. "
                    f"Set data.ignore_columns=[images], or choose one of these types: {', '.join(IMAGE_TYPES)}"
                )
            raise ValueError(
                "it has images, and model.path takes only text. "
                "Choose a vision model, or set data.ignore_columns=[images]"
            )
        return {}
    found: dict[str, list[Any]] = {"image": [], "video": []}
    columns = {str(name).lower(): value for name, value in row.items() if value is not None}
    for kind in found:
        several = columns.get(f"{kind}s", [])
        several = json.loads(several) if isinstance(several, str) and several.startswith("[") else several  # a CSV cell
        is_list = isinstance(several, list | tuple) or getattr(several, "dtype", None) == "object"
        found[kind] = (list(several) if is_list else [several]) or ([columns[kind]] if kind in columns else [])
    return found


def with_media(
    messages: list[Message], vision: Vision | None, given: Mapping[str, list[Any]] | None = None, origin: str = ""
) -> list[Message]:
    """Return the messages with each image or video read into a part {"type": kind, kind: Media}.

    Those that are `given` beside the messages fill the empty parts and the tags <image> and <video>, or else begin the
    first user message. Raise ValueError if one is broken or has no place.
    """
    left = {kind: list(values) for kind, values in (given or {}).items() if values}
    if given:
        for message in messages:
            _check_places(message, left)
    if not left and all(not isinstance(message.get("content"), list) for message in messages):
        return messages
    contents = [_parts(message, left) for message in messages]
    for kind in left:
        _make_places(kind, len(left[kind]), messages, contents)
    folder = Path(origin.rpartition(", ")[0]).parent

    def read(part: Any) -> Any:
        if not (kind := _kind(part)):
            return part
        if vision is None or (len(part) == 1 and not left.get(kind)):
            article = "an" if kind == "image" else "a"
            raise ValueError(f"a message has a place for {article} {kind}, which is not given")
        if len(part) == 1:
            value = left[kind].pop(0)
        else:
            value = (
                part[kind]
                if isinstance(part.get(kind), Media)
                else part[kind]
                if isinstance(part.get(kind), Media)
                else part
            )
        return {"type": kind, kind: vision.read(kind, value, folder)}

    return [
        message | {"content": list(map(read, parts))} if any(map(_kind, parts)) else message
        for message, parts in zip(messages, contents, strict=True)
    ]


def media_in(messages: Sequence[Message]) -> list[Media]:
    """Return the images and videos of messages that `with_media` has read, in order."""
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    return [part[kind] for part in parts if (kind := _kind(part))]


def whole_media(media: Sequence[Media], start: int, stop: int) -> tuple[slice, tuple[Media, ...]]:
    """Narrow the token range from `start` to `stop` so that it cuts no image, and return it with its media."""
    start = next((each.end for each in media if each.start < start < each.end), start)
    stop = next((each.start for each in media if each.start < stop < each.end), stop)
    kept = [each for each in media if start <= each.start and each.end <= stop]
    return slice(start, stop), tuple(replace(each, start=each.start - start) for each in kept)


def _check_places(message: Message, given: Mapping[str, list[Any]]) -> None:
    text = message.get("content")
    tags = _TAG.findall(text) if isinstance(text, str) and message["role"] == "user" else []
    if missing := {tag[1:-1] for tag in tags} - given.keys():
        kind = min(missing)
        raise ValueError(f"it has the tag <{kind}>, and nothing in a column named {kind}s")
    if message.get("images"):
        raise ValueError("a message has its own key images. Give those as content parts, or in the row's column")


def _make_places(kind: str, count: int, messages: list[Message], contents: list[list[Any]]) -> None:
    """Make sure that `contents` have `count` empty parts of that kind. If they have no such part, add them."""
    own = [part for parts in contents for part in parts if _kind(part) == kind]
    places = sum(len(part) == 1 for part in own)
    first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if not own and first_user is not None:
        contents[first_user] = [{"type": kind}] * count + contents[first_user]
    elif places != count:
        raise ValueError(f"its messages have {places} places for the {count} in its column of {kind}s")


def _kind(part: Any) -> str | None:
    return KINDS.get(part.get("type", "")) if isinstance(part, Mapping) else None


def _parts(message: Message, tagged: Mapping[str, Any]) -> list[Any]:
    """Return a message's content as parts without null keys. Each tag of a kind in `tagged` becomes a part."""
    content = message.get("content") or []
    parts = list[Any]()
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if _kind(part):
            parts.append({key: value for key, value in part.items() if value is not None and key not in _IDLE})
        elif tagged and message["role"] != "assistant" and isinstance(part, Mapping) and "text" in part:
            for piece in filter(None, _TAG.split(part["text"])):
                is_tag = _TAG.fullmatch(piece) and piece[1:-1] in tagged
                parts.append({"type": piece[1:-1]} if is_tag else {"type": "text", "text": piece})
        else:
            parts.append(part)
    return parts
