"""In the dcp checkpoint format, each rank writes its own shards, and any parallel layout can load them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rlcore.checkpoints.dcp_index import Index
from rlcore.checkpoints.migrating import stored_names
from rlcore.contracts import CheckpointCapability, Engine, EngineState, carried_weights
from rlcore.runtime.collectives import background_group
from rlcore.weights import View, marking_wide
from rlcore.weights.storage import Folder
from rlcore.weights.tensor_files import StoredTensor, read_file, write_file

_CARRIED = "carried.safetensors"  # holds the tensors of the model's files that the engine does not use

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is no cause for concern


@dataclass
class DcpFormat:
    """Each rank saves its own shards in the background, and the checkpoint loads on any number of ranks."""

    supports = frozenset({CheckpointCapability.OPTIMIZER})

    def save(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> Callable[[], None]:
        """Copy this rank's tensors to host memory, and return a function that writes them."""
        from torch.distributed import checkpoint as dcp

        from rlcore.checkpoints.dcp_storage import Writer

        state = engine.state()
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors(state, contents).items()}
        group = background_group() if dist.is_initialized() else None
        views = {
            name: own | {copy: own[file] for copy, file in state.copies.items() if file in own}
            for name, own in state.views.items()
        }
        rank = dist.get_rank() if group else 0
        carried = carried_weights(engine) if "model" in contents and rank == 0 else {}
        writer = Writer(Index(folder, {}, views), rank)

        def write() -> None:
            _unwrapped(dcp.save, copies, storage_writer=writer, process_group=group, no_dist=not group)
            if carried:
                write_file(folder, _CARRIED, carried)

        return write

    def load(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> None:
        """Read the parts of each tensor that this rank holds into the engine's state."""
        from torch.distributed import checkpoint as dcp

        from rlcore.checkpoints.dcp_storage import Reader

        index = Index.read(folder)
        tensors = _tensors(engine.state(), contents)
        stored = {name: entry["shape"] for name, entry in index.tensors.items() if name.partition("/")[0] in contents}
        names = stored_names(folder, stored, {name: tensor.shape for name, tensor in tensors.items()})
        targets = {own: tensors[name] for name, own in names.items()}
        _unwrapped(dcp.load, targets, storage_reader=Reader(index), no_dist=True)

    def weights(self, folder: Folder) -> dict[str, StoredTensor]:
        """Return lazy tensors under their Hugging Face names, which are joined from the shards when read."""
        index = Index.read(folder)
        trained = {
            file_name: View(tuple(shape), tuple(stride), *rest).into_stored(index.whole(f"model/{name}"))
            for name, views in index.views.items()
            for file_name, (shape, stride, *rest) in views.items()
        }
        if _CARRIED not in folder.names():
            return trained
        return trained | marking_wide(read_file(folder, _CARRIED))


def _tensors(state: EngineState, contents: Sequence[str]) -> dict[str, Tensor]:
    return {f"{content}/{name}": tensor for content in contents for name, tensor in getattr(state, content).items()}


def _unwrapped(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call the function, and raise the first rank's error in place of torch's wrapper, which is no Exception."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        function(*args, **kwargs)
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
