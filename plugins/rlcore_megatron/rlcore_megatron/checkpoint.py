"""In this checkpoint format, each rank writes its own shards, as blocks of the tensors of the model's files.

No name or offset tells the layout, so any layout loads it, and an export only joins blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from rlcore import UsageError
from rlcore.checkpoints import Index
from rlcore.contracts import CheckpointCapability, Engine
from rlcore.weights import DTYPE_NAMES, Folder, StoredTensor, file_layout, require_tensors, write_file
from rlcore_megatron.engine import MegatronEngine

_MOMENTS = ("exp_avg", "exp_avg_sq")
_STEP = "optimizer/step"
# A block is its whole tensor's name and shape, its offsets in that tensor, and its values.
_Block = tuple[str, Sequence[int], Sequence[int], StoredTensor]


@dataclass
class MegatronFormat:
    """Each Megatron rank saves its own shards, and the checkpoint loads under any parallel sizes."""

    supports = frozenset({CheckpointCapability.OPTIMIZER})

    def save(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> Callable[[], None]:
        """Copy this rank's shards to the CPU, and return a function that writes them, and on rank 0 the index."""
        held = _megatron(engine).held
        rank = dist.get_rank()
        files: dict[str, dict[str, StoredTensor]] = {}
        entries = []
        for content in contents:
            blocks = {f"{name}@{list(at)}": (name, shape, at, t) for name, shape, at, t in _blocks(held, content)}
            file = f"{content}-{rank:05d}.safetensors"
            files[file] = {key: block[3] for key, block in blocks.items()}
            for key, position in file_layout(files[file])[1].items():
                name, shape, offsets, tensor = blocks[key]
                chunk = {"offsets": offsets, "sizes": tensor.shape, "file": file, "position": position}
                entries.append((name, tuple(shape), DTYPE_NAMES[tensor.dtype], chunk))
        # Gather now, so that the writing thread needs no collective, and one rank's full disk stalls no other.
        gathered = None if rank else [entries] * dist.get_world_size()
        dist.gather_object(entries, gathered)

        # Buffers keep their dtype, and so do tensors that the files keep in fp32.
        views = {name: {name: name in held.wide or not blank.requires_grad} for name, blank in held.blanks.items()}
        views |= {name: {name: tensor.keeps_dtype} for name, tensor in (held.carried | held.tower).items()}
        for copy, name in (held.copies | held.tied_copies).items():
            views[name][copy] = False

        def write() -> None:
            for file, tensors in files.items():
                write_file(folder, file, tensors)
            if gathered:
                index = Index(folder, {}, views)
                for name, shape, dtype, chunk in (entry for of_rank in gathered for entry in of_rank):
                    described = index.tensors.setdefault(name, {"shape": shape, "dtype": dtype, "chunks": []})
                    described["chunks"].append(chunk)
                index.write()

        return write

    def load(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> None:
        """Read the parts of the weights and the moments that this rank holds under the current layout."""
        engine = _megatron(engine)
        index = Index.read(folder)
        if "model" in contents:
            engine.load_weights(self.weights(folder), folder)
        if "optimizer" in contents:
            held = engine.held
            blanks = engine.held.trained_blanks()
            stored = {name: entry["shape"] for name, entry in index.tensors.items() if name.startswith("optimizer/")}
            needed = {f"optimizer/{name}/{kind}": blank.shape for name, blank in blanks.items() for kind in _MOMENTS}
            require_tensors(folder, stored, needed | {_STEP: ()})
            for kind in _MOMENTS:
                held.fill(kind, {name: index.whole(f"optimizer/{name}/{kind}") for name in blanks})
            index.whole(_STEP).copy_to(engine.state().optimizer["step"])

    def weights(self, folder: Folder) -> dict[str, StoredTensor]:
        """Return the saved weights by their Hugging Face names. Blocks are joined only when a tensor is read."""
        index = Index.read(folder)
        return {
            file_name: replace(index.whole(f"model/{name}"), keeps_dtype=keeps_dtype)
            for name, views in index.views.items()
            for file_name, keeps_dtype in views.items()
        }


def _blocks(held: Any, content: str) -> Iterator[_Block]:
    """Yield copies of this rank's blocks, since training goes on while they are written."""

    def copied(tensor: torch.Tensor) -> StoredTensor:
        return StoredTensor.of(tensor.to("cpu", copy=True))

    kinds = ("master",) if content == "model" else _MOMENTS
    for kind in kinds:
        for name, offsets, tensor in held.boxes(kind):
            key = f"model/{name}" if content == "model" else f"optimizer/{name}/{kind}"
            yield key, held.blanks[name].shape, offsets, copied(tensor)
    if content == "model":
        for name, tensor in list((held.carried | held.tower).items())[dist.get_rank() :: dist.get_world_size()]:
            yield f"model/{name}", tensor.shape, (0,) * len(tensor.shape), tensor
    elif dist.get_rank() == 0:
        yield _STEP, (), (), copied(held.optimizer.steps)


def _megatron(engine: Engine) -> MegatronEngine:
    if not isinstance(engine, MegatronEngine):
        raise UsageError(
            "Only engine=megatron reads and writes checkpoint=megatron. For another engine, set checkpoint=dcp, "
            "and take the weights over with `rlcore export`."
        )
    return engine
