"""The dcp format keeps its table of contents in JSON, where torch's own format uses a pickle."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.weights.storage import Folder
from rlcore.weights.tensor_files import DTYPES, StoredTensor, in_file

INDEX = "index.json"


@dataclass
class Index:
    """An index says in which file, and at which offset, each chunk of each tensor is stored."""

    folder: Folder
    tensors: dict[str, Any]  # each tensor's shape, dtype and chunks, by "content/name"
    views: dict[str, Any]

    @classmethod
    def read(cls, folder: Folder) -> "Index":
        """Load the index.json of one role's folder in a checkpoint."""
        return cls(folder, **json.loads(folder.read(INDEX)))

    def write(self) -> None:
        """Store the index as index.json in its folder."""
        self.folder.write(INDEX, json.dumps({"tensors": self.tensors, "views": self.views}).encode())

    def chunk(self, name: str, chunk: dict[str, Any]) -> StoredTensor:
        """Return one chunk of the named tensor, without reading it yet."""
        dtype = DTYPES[self.tensors[name]["dtype"]]
        return in_file(self.folder, chunk["file"], chunk["position"], chunk["sizes"], dtype)

    def whole(self, name: str) -> StoredTensor:
        """Return the named tensor, whose rows are joined from its chunks when they are read."""
        entry = self.tensors[name]
        shape = tuple(entry["shape"])
        dtype = DTYPES[entry["dtype"]]

        def rows(start: int, stop: int) -> Tensor:
            joined = torch.empty(stop - start, *shape[1:], dtype=dtype)
            for chunk in entry["chunks"]:
                top, *corner = chunk["offsets"] or [0]
                height, *sizes = chunk["sizes"] or [1]
                first = max(start, top)
                last = min(stop, top + height)
                if first < last:
                    box = [slice(offset, offset + size) for offset, size in zip(corner, sizes, strict=True)]
                    joined[first - start : last - start, *box] = self.chunk(name, chunk).rows(first - top, last - top)
            return joined

        return StoredTensor(shape, dtype, rows)
