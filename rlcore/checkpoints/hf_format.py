"""Writes folders that `from_pretrained` loads: the final model, and checkpoints of weights alone."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlcore.checkpoints.migrating import stored_names
from rlcore.contracts import Engine, carried_weights
from rlcore.errors import RunError
from rlcore.roles import EngineRole
from rlcore.weights import assemble, in_buckets
from rlcore.weights.quantised import read_model
from rlcore.weights.storage import Folder
from rlcore.weights.tensor_files import StoredTensor, holds_adapter, write_model

_SHARD_BYTES = 2**31


@dataclass
class HuggingFaceFormat:
    """Saves only the weights, as a Hugging Face folder in the compute dtype. Training waits for the save."""

    def save(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> Callable[[], None]:
        """Write the weights at once, since a host may have no room for a copy. The returned function does nothing."""
        write_weights(engine, folder)
        return lambda: None

    @torch.no_grad()
    def load(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> None:
        """Copy the stored weights into the engine's state, sharding them as the engine does."""
        from torch.distributed.tensor import DTensor, distribute_tensor

        if hasattr(engine, "checkpoint_formats"):  # such an engine's state does not hold whole tensors
            return engine.load_weights(read_model(folder))  # type: ignore[attr-defined]
        state = engine.state()
        files = read_model(folder)
        unread = carried_weights(engine).keys() | state.copies.keys()
        stored = {name: tensor.shape for name, tensor in files.items() if name not in unread}
        needed = {name: view.shape for views in state.views.values() for name, view in views.items()}
        files = {name: files[own] for name, own in stored_names(folder, stored, needed).items()}
        for name, tensor in state.model.items():
            if not state.views[name].keys() <= files.keys():
                continue
            whole = assemble(torch.empty(tensor.shape, dtype=tensor.dtype), state.views[name], files)
            if isinstance(tensor, DTensor):
                whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor.copy_(whole)

    def weights(self, folder: Folder) -> dict[str, StoredTensor]:
        """Return the folder's tensors, which already have their Hugging Face names."""
        return read_model(folder)


def write_weights(engine: Engine, folder: Folder) -> None:
    """Write the engine's weights as safetensors files. Every worker must call this, and the first one writes."""
    writes = not dist.is_initialized() or dist.get_rank() == 0
    state = engine.state()
    bucket_bytes = math.inf if holds_adapter(state.model) else _SHARD_BYTES  # peft reads only one file

    def tensors() -> Iterator[tuple[str, Any]]:
        for bucket in engine.weights(bucket_bytes / 4):
            yield from bucket.items()
            yield from ((copy, bucket[name]) for copy, name in state.copies.items() if name in bucket)
        yield from carried_weights(engine).items()

    write_model(folder if writes else None, in_buckets(tensors(), bucket_bytes))


def write_metadata(role: EngineRole, folder: Folder) -> list[str]:
    """Write the model's config, tokenizer and other side files, and return their names."""
    with tempfile.TemporaryDirectory() as scratch:
        role.model.save_metadata(Path(scratch), role.dtype)
        files = {
            path.relative_to(scratch).as_posix(): path for path in sorted(Path(scratch).rglob("*")) if path.is_file()
        }
        for name, path in files.items():
            folder.write(name, path.read_bytes())
    return list(files)


async def save_model(role: EngineRole, folder: Path) -> None:
    """Write the role's model as a Hugging Face folder, which exists only once it is complete."""
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        await role.call(write_weights, Folder(partial))
        write_metadata(role, Folder(partial))
    except OSError as error:
        raise RunError(
            f"{folder} could not be written. Make room, and run again to go on from a checkpoint: {error}"
        ) from error
    partial.rename(folder)
