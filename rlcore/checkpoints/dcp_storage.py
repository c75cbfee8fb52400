"""The storage for torch.distributed.checkpoint, which decides which rank writes and reads each chunk."""

from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from rlcore.checkpoints.dcp_index import Index
from rlcore.weights.tensor_files import DTYPE_NAMES, DTYPES, StoredTensor, slab_spans, write_file


class _Plain:
    """This base class has the steps of torch's storage interface that need no work here."""

    def reset(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_up_storage_writer = set_up_storage_reader = reset

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class Writer(_Plain, dcp.StorageWriter):
    """Writes one safetensors file for each content, such as the model or the optimiser, on each rank."""

    def __init__(self, index: Index, rank: int) -> None:
        self._index = index
        self._rank = rank

    def write_data(self, plan: Any, planner: Any) -> Future[list[WriteResult]]:
        """Write this rank's chunks that are not empty, and return where each one is stored."""
        results = []
        items = [item for item in plan.items if item.tensor_storage_size() and all(item.tensor_data.chunk.sizes)]
        for content in sorted({item.index.fqn.partition("/")[0] for item in items}):
            file = f"{content}-{self._rank:05d}.safetensors"
            own = {item.index.fqn: item for item in items if item.index.fqn.startswith(f"{content}/")}
            tensors = {name: StoredTensor.of(planner.resolve_data(item)) for name, item in own.items()}
            for name, position in write_file(self._index.folder, file, tensors).items():
                chunk = own[name].tensor_data.chunk
                entry = {"offsets": list(chunk.offsets), "sizes": list(chunk.sizes), "file": file, "position": position}
                results.append(WriteResult(own[name].index, tensors[name].nbytes, entry))
        return _done(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        """Gather all ranks' chunks into the index, and write it. torch calls this on the coordinating rank only."""
        for name, tensor in metadata.state_dict_metadata.items():
            self._index.tensors[name] = {
                "shape": tensor.size,
                "dtype": DTYPE_NAMES[tensor.properties.dtype],
                "chunks": [],
            }
        for result in (result for of_rank in results for result in of_rank):
            self._index.tensors[result.index.fqn]["chunks"].append(result.storage_data)
        self._index.write()


class Reader(_Plain, dcp.StorageReader):
    """Reads the files that `Writer` wrote, a few rows at a time."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        """Describe the index's tensors and chunks in the form that torch's planner takes."""
        described: dict[str, Any] = {}
        for name, entry in self._index.tensors.items():
            chunks = [ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]]
            described[name] = TensorStorageMetadata(
                TensorProperties(DTYPES[entry["dtype"]]), torch.Size(entry["shape"]), chunks
            )
        return dcp.Metadata(described)

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        """Copy each planned part of a stored chunk into its target tensor."""
        for item in plan.items:
            name = item.storage_index.fqn
            chunk = self._index.chunk(name, self._index.tensors[name]["chunks"][item.storage_index.index])
            top, *corner = item.storage_offsets or [0]
            _, *sizes = item.lengths or [1]
            box = [slice(offset, offset + size) for offset, size in zip(corner, sizes, strict=True)]
            target = torch.atleast_1d(planner.resolve_tensor(item).detach())
            for start, stop in slab_spans(item.lengths):
                target[start:stop] = chunk.rows(top + start, top + stop)[:, *box]
        return _done(None)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
