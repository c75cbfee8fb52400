"""Maps each tensor of this rank to its place in the tensors of the files, for loading, syncing and saving."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlcore import UsageError
from rlcore.weights import StoredTensor, slab_spans
from rlcore_megatron.architectures import Source, Split
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.experts import own_experts
from rlcore_megatron.stage import Stage


class Box(NamedTuple):
    """A box is a block of a tensor of the files, as a view into memory."""

    name: str
    offsets: tuple[int, ...]
    tensor: Tensor

    @property
    def place(self) -> tuple[slice, ...]:
        """The slices that select this block from the whole tensor."""
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.tensor.shape, strict=True))

    def fill(self, whole: StoredTensor) -> None:
        """Read this block from the stored tensor, a slab of rows at a time."""
        target = torch.atleast_1d(self.tensor)
        top = self.offsets[0] if self.offsets else 0
        for start, stop in slab_spans((len(target), *whole.shape[1:])):
            target[start:stop] = whole.rows(top + start, top + stop)[:, *self.place[1:]]


class Part(NamedTuple):
    """A part is some rows of a tensor in memory, with their top left corner in a tensor of the files."""

    name: str
    shape: tuple[int, ...]  # The shape of the whole tensor in the files.
    rows: int
    top: int
    left: int


@dataclass
class Placed:
    """Describes one tensor of this rank, and the parts of the files that it holds."""

    name: str
    owner: nn.Module
    tensor: Any  # It has the attributes that Megatron gives a parameter.
    parts: list[Part]  # They are in the order of its rows, and padding may follow them.
    split: Split
    is_expert: bool = False
    is_copy: bool = False  # A lower tensor-parallel rank or an earlier stage holds the same values.

    def boxes(self, flat: Tensor, start: int = 0) -> Iterator[Box]:
        """Yield the blocks of `flat`, which stands for the tensor's elements from `start` on."""
        width = self.tensor.shape[-1] if self.tensor.ndim > 1 else 1
        first = -start
        for part in self.parts:
            low = max(-first, 0)
            high = min(len(flat) - first, part.rows * width)
            while low < high:  # This yields at most the end of a row, some whole rows, and the start of a row.
                row, column = divmod(low, width)
                rows = 0 if column else (high - low) // width
                shape = ((rows, width) if rows else (1, min(width - column, high - low)))[: len(part.shape)]
                block = flat[first + low :][: math.prod(shape)].view(shape)
                yield Box(part.name, (part.top + row, part.left + column)[: len(shape)], block)
                low += block.numel()
            first += part.rows * width


def place_stage(stage: Stage, blueprint: Blueprint) -> list[Placed]:
    """Place every parameter and buffer of a stage, by the architecture's table."""
    files = blueprint.files.tensors | blueprint.files.predictors
    placed = []
    for name, tensor in (*stage.named_parameters(), *stage.named_buffers()):
        # Transformer Engine numbers a tensor for each expert.
        layer, rest, expert = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)((?<=weight)\d+)?", name).groups()  # type: ignore
        if not tensor.numel():  # Transformer Engine has empty tensors in place of biases.
            continue
        if not (source := blueprint.architecture.tensors.get(f"layers.{{layer}}.{rest}" if layer else rest)):
            raise UsageError(f"The table for {blueprint.files.config.model_type} models lacks {name}. Add it there.")
        is_expert = "{expert}" in source.names[0]
        experts = own_experts(blueprint) if is_expert else range(1)
        numbers = [experts[int(expert)]] if expert else experts
        names = tuple(each.format(layer=layer, expert=number) for number in numbers for each in source.names)
        owner = stage.get_submodule(name.rpartition(".")[0])
        placed.append(place(name, owner, tensor, Source(names, source.split), files, blueprint, is_expert))
        placed[-1].is_copy |= name == "embedding.weight" and not stage.is_first
    return placed


def place(
    name: str,
    owner: nn.Module,
    tensor: Tensor,
    source: Source,
    files: Mapping[str, StoredTensor],
    blueprint: Blueprint,
    is_expert: bool = False,
) -> Placed:
    """Locate one tensor's shard in the files, and raise UsageError if their shapes do not fit it."""
    group = blueprint.groups.expt_tp if is_expert else blueprint.groups.tp
    path = blueprint.files.settings.path
    rank = group.rank()
    ranks = group.size()
    parts = []
    rows, width = (math.prod(tensor.shape[:-1]), tensor.shape[-1:]) if tensor.ndim > 1 else (len(tensor), ())
    left = rank * tensor.shape[-1] if source.split == "columns" else 0
    whole_width = (ranks * tensor.shape[-1],) if source.split == "columns" else width
    for each in source.names:
        if each not in files:
            raise UsageError(f"model.path: {path} lacks {each}. Give a complete model.")
        shape = files[each].shape
        share = -(-shape[0] // ranks) if source.split == "rows" else shape[0]
        top = rank * share if source.split == "rows" else 0
        parts.append(Part(each, shape, min(share, shape[0] - top), top, left))
        rows -= share
    is_padded = hasattr(owner, "vocab_start_index")
    if rows or any(
        part.shape[1:] != whole_width
        or (part.shape[0] != blueprint.files.config.vocab_size if is_padded else part.shape[0] % part.rows)
        for part in parts
    ):
        found = ", ".join(f"{part.name} of shape {part.shape}" for part in parts[:3])
        raise UsageError(f"model.path: {path} has {found}, which does not fit its config. Give a consistent model.")
    return Placed(name, owner, tensor, parts, source.split, is_expert, is_copy=not source.split and rank > 0)
