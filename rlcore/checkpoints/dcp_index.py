"""The dcp format's table of contents, in JSON where torch's own is a pickle."""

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
    folder: Folder
    tensors: dict[str, Any]  # by "content/name": its shape, dtype and chunks
    views: dict[str, Any]

    @classmethod
    def read(cls, folder: Folder) -> "Index":
        return cls(folder, **json.loads(folder.read(INDEX)))

    def write(self) -> None:
        self.folder.write(INDEX, json.dumps({"tensors": self.tensors, "views": self.views}).encode())

    def chunk(self, name: str, chunk: dict[str, Any]) -> StoredTensor:
        dtype = DTYPES[self.tensors[name]["dtype"]]
        return in_file(self.folder, chunk["file"], chunk["position"], chunk["sizes"], dtype)

    def whole(self, name: str) -> StoredTensor:
        entry = self.tensors[name]
        shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]

        def rows(start: int, stop: int) -> Tensor:
            joined = torch.empty(stop - start, *shape[1:], dtype=dtype)
            for chunk in entry["chunks"]:
                (top, *corner), (height, *sizes) = chunk["offsets"] or [0], chunk["sizes"] or [1]
                first, last = max(start, top), min(stop, top + height)
                if first < last:
                    box = [slice(offset, offset + size) for offset, size in zip(corner, sizes, strict=True)]
                    joined[first - start : last - start, *box] = self.chunk(name, chunk).rows(first - top, last - top)
            return joined

        return StoredTensor(shape, dtype, rows)
