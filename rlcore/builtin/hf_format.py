"""A folder that `from_pretrained` loads."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file

from rlcore.contracts import Engine
from rlcore.model import Model
from rlcore.roles import EngineRole

_SHARD_BYTES = 2**31


@dataclass
class HuggingFaceFormat:
    async def save(self, policy: EngineRole, model: Model, folder: Path) -> None:
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        await policy.call(_write_weights, partial)
        model.save_metadata(partial, policy.setup.dtype)
        partial.rename(folder)


def _write_weights(engine: Engine, folder: Path) -> None:
    shards, size = [], 0
    for index, bucket in enumerate(engine.weights(_SHARD_BYTES)):
        # Copies, since safetensors refuses views into one tensor, as a layer's experts are.
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in bucket.items()}
        save_file(tensors, folder / str(index), metadata={"format": "pt"})
        shards.append(list(tensors))
        size += sum(tensor.nbytes for tensor in tensors.values())
    files = [f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    for index, file in enumerate(files if len(shards) > 1 else ["model.safetensors"]):
        (folder / str(index)).rename(folder / file)
    if len(shards) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index_file = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index_file, indent=2))
