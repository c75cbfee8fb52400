"""Whole episodes in parquet: a file a step, and a row a group."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from rlcore.episodes import Episode, Group, Prompt, Score, Trajectory
from rlcore.errors import UsageError

_VERSION = b"1"
_IDS = pa.list_(pa.int32())
_ARRAYS = {"token_ids": np.int32, "trained": bool, "logprobs": np.float32, "versions": np.int32}
_TRAJECTORY = pa.struct(
    {name: pa.list_(pa.from_numpy_dtype(t)) for name, t in _ARRAYS.items()} | {"kept_ids": pa.list_(_IDS)}
)
_TEXTS = dict.fromkeys(("response", "finish_reason", "score"), pa.string())
_EPISODE = pa.struct({"trajectories": pa.list_(_TRAJECTORY), **_TEXTS})
_SCHEMA = pa.schema(
    {"prompt_ids": _IDS, "prompt": pa.string(), "temperature": pa.float64(), "episodes": pa.list_(_EPISODE)}
)


def write_episodes(folder: Path, step: int, groups: list[Group], tokenizer: Any) -> None:
    rows = []
    for group in groups:
        prompt = {name: getattr(group.prompt, name) for name in Prompt.__slots__ if name != "token_ids"}
        episodes = [
            {
                "trajectories": [{name: getattr(t, name) for name in (*_ARRAYS, "kept_ids")} for t in e.trajectories],
                "response": e.response,
                "finish_reason": e.finish_reason,
                "score": json.dumps(asdict(e.score), default=float),
            }
            for e in group.episodes
        ]
        described = {"prompt_ids": group.prompt.token_ids, "prompt": json.dumps(prompt, default=_plain)}
        rows.append({**described, "temperature": group.temperature, "episodes": episodes})
    schema = _SCHEMA.with_metadata({"rlcore_episodes": _VERSION, "vocabulary": _vocabulary(tokenizer)})
    folder.mkdir(exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows, schema), partial := folder / f"step_{step}.partial")
    partial.replace(partial.with_suffix(".parquet"))


def find_episodes(path: Path, tokenizer: Any) -> list[Path]:
    """In the order of their steps, each checked to be readable with this tokenizer."""
    found = [path] if path.is_file() else [*path.glob("step_*.parquet"), *path.glob("episodes/step_*.parquet")]
    if not found:
        raise UsageError(f"source.path: {path} holds no episodes. Store some with trainer.save_episodes=true.")
    for file in found:
        try:
            metadata = parquet.read_schema(file).metadata or {}
        except pa.ArrowException as error:
            raise UsageError(f"{file} is damaged. Remove it, or store it again: {error}") from None
        if metadata.get(b"rlcore_episodes") != _VERSION:
            raise UsageError(
                f"{file} is not from trainer.save_episodes, or is from a newer rlcore. Use a file that is."
            )
        if metadata[b"vocabulary"] != _vocabulary(tokenizer):
            raise UsageError(f"{file} was sampled with another tokenizer. Choose a model.path that has the same one.")
    return sorted(found, key=lambda file: [int(number) for number in re.findall(r"\d+", file.stem)])


def read_prompts(file: Path) -> list[Prompt]:
    return [_prompt(row) for row in parquet.read_table(file, columns=["prompt_ids", "prompt"]).to_pylist()]


def read_episodes(file: Path, step: int) -> list[Group]:
    rows = (row for batch in parquet.ParquetFile(file).iter_batches(16) for row in batch.to_pylist())
    return [Group(_prompt(row), list(map(_episode, row["episodes"])), step, row["temperature"]) for row in rows]


def _prompt(row: dict[str, Any]) -> Prompt:
    return Prompt(np.array(row["prompt_ids"], np.int32), **json.loads(row["prompt"]))


def _episode(stored: dict[str, Any]) -> Episode:
    trajectories = []
    for arrays in stored["trajectories"]:
        trajectories.append(trajectory := Trajectory([]))
        vars(trajectory).update({name: np.array(arrays[name], dtype) for name, dtype in _ARRAYS.items()})
        trajectory.kept_ids = [np.array(ids, np.int32) for ids in arrays["kept_ids"]]
    return Episode(trajectories, stored["response"], stored["finish_reason"], Score(**json.loads(stored["score"])))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _vocabulary(tokenizer: Any) -> bytes:
    """A fingerprint, from a sample of the tokens."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(0, tokenizer.vocab_size, 61)))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16].encode()
