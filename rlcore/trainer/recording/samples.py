"""Writes a step's episodes to samples/ and images/, for people to read."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlcore.data.episode_files import plain
from rlcore.episodes import Group, Media, shown_text
from rlcore.model import Model
from rlcore.runtime.redaction import without_known

_THUMBNAIL = 384  # pixels of the longer side


def write_samples(
    folder: Path, split: str, step: int, groups: Sequence[Group], model: Model, count: int | None
) -> None:
    """Write the first `count` episodes, or all if it is None, as JSON lines with known secrets removed."""
    lines = itertools.chain.from_iterable(_lines(folder, split, step, group, model) for group in groups)
    text = "".join(itertools.islice(lines, count))
    (folder / "samples").mkdir(exist_ok=True)
    (folder / "samples" / f"{split}_{step}.jsonl").write_text(without_known(text), encoding="utf-8", errors="replace")


def _lines(folder: Path, split: str, step: int, group: Group, model: Model) -> Iterator[str]:
    prompt = group.prompt
    text = shown_text(prompt.token_ids, prompt.media, model.tokenizer)
    # The prompt can be long, so it is encoded once for the whole group.
    common = _members({"step": step, "split": split, "origin": prompt.origin, "prompt": text})
    for episode in group.episodes:
        line: dict[str, Any] = {"response": episode.response, "answer": prompt.answer}
        line |= {"reward": episode.score.reward, "parts": episode.score.parts}
        line |= {"error": episode.score.error, "finish_reason": episode.finish_reason}
        if episode.messages:
            line["messages"] = episode.messages
        if media := {each.key: each for t in (prompt, *episode.trajectories) for each in t.media}:  # type: ignore[attr-defined]
            line |= {"images": list(media), "prompt_images": len({each.key for each in prompt.media})}
            for each in media.values():
                _write_thumbnail(folder / "images" / f"{each.key}.jpg", each, model)
        yield f"{{{common}, {_members(line)}}}\n"


def _members(values: dict[str, Any]) -> str:
    return json.dumps(values, ensure_ascii=False, default=plain)[1:-1]


def _write_thumbnail(file: Path, media: Media, model: Model) -> None:
    """Write a small JPEG of an image, or of a video's first frame, unless it exists."""
    if not file.exists():
        (image, *_), _ = model.vision.frames(media)
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        file.parent.mkdir(exist_ok=True)
        image.save(file, quality=85)
