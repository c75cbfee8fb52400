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

# Fused experts are stacked in these tensors. Each gives the tensor, which of its equal sections, and their number.
_FUSED = {"gate_proj": ("gate_up_proj", 0, 2), "up_proj": ("gate_up_proj", 1, 2), "down_proj": ("down_proj", 0, 1)}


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
    """A part is some rows of a matrix or vector, with their top left corner in a tensor of the files."""

    name: str
    shape: tuple[int, ...]  # The shape of the whole tensor in the files.
    rows: int
    top: int
    left: int
    # If that tensor has three dimensions, the matrix is its slice along this axis and at this index.
    within: tuple[int, int] | None = None

    @property
    def matrix(self) -> tuple[int, ...]:
        """The shape of the whole matrix or vector."""
        return tuple(size for axis, size in enumerate(self.shape) if not self.within or axis != self.within[0])

    def box(self, row: int, column: int, block: Tensor) -> Box:
        """Return the box of a block whose top left corner is at this row and column of the part."""
        offsets = [self.top + row, self.left + column][: block.ndim]
        if self.within:
            offsets.insert(*self.within)
            block = block.unsqueeze(self.within[0])
        return Box(self.name, tuple(offsets), block)


@dataclass
class Placed:
    """Describes one tensor of this rank, and the parts of the files that it holds."""

    name: str
    owner: nn.Module
    tensor: Any  # It has the attributes that Megatron gives a parameter.
    parts: list[Part]  # They are in the order of its rows, and padding may follow them.
    source: Source
    is_expert: bool = False
    is_copy: bool = False  # A lower tensor-parallel rank or an earlier stage holds the same values.

    @property
    def split(self) -> Split:
        """The dimension in which tensor parallelism divides it."""
        return self.source.split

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
                shape = ((rows, width) if rows else (1, min(width - column, high - low)))[: len(part.matrix)]
                block = flat[first + low :][: math.prod(shape)].view(shape)
                yield part.box(row, column, block)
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
        source = source._replace(names=tuple(map(blueprint.files.named, names)))
        owner = stage.get_submodule(name.rpartition(".")[0])
        placed.append(place(name, owner, tensor, source, files, blueprint, is_expert))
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
    rank = group.rank()
    ranks = group.size()
    rows, width = (math.prod(tensor.shape[:-1]), tensor.shape[-1:]) if tensor.ndim > 1 else (len(tensor), ())
    left = rank * tensor.shape[-1] if source.split == "columns" else 0
    whole_width = (ranks * tensor.shape[-1],) if source.split == "columns" else width
    is_padded = hasattr(owner, "vocab_start_index")
    sections = [_located(each, files, blueprint) for each in source.names]
    fits = not is_padded or sections[0].rows == blueprint.files.config.vocab_size
    if source.sections:
        heights = source.sections(blueprint.files.config)
        fits &= sum(heights) == sections[0].rows
        sections[:1] = [sections[0]._replace(rows=size, top=sum(heights[:index])) for index, size in enumerate(heights)]
    parts = []
    for section in sections:
        share = -(-section.rows // ranks) if source.split == "rows" else section.rows
        top = rank * share if source.split == "rows" else 0
        parts.append(section._replace(rows=min(share, section.rows - top), top=section.top + top, left=left))
        fits &= section.matrix[1:] == whole_width and (is_padded or source.split != "rows" or not section.rows % ranks)
        rows -= share
    if rows or not fits:
        shapes = {part.name: part.shape for part in parts}
        raise _misfit(blueprint, dict(list(shapes.items())[:4]))
    return Placed(name, owner, tensor, parts, source, is_expert, is_copy=not source.split and rank > 0)


def _located(name: str, files: Mapping[str, StoredTensor], blueprint: Blueprint) -> Part:
    """Return all rows of a matrix or vector. An expert's may lie in a tensor that stacks all experts."""
    if name in files:
        shape = files[name].shape
        is_convolution = len(shape) == 3 and shape[1] == 1
        return Part(name, shape, shape[0], 0, 0, (1, 0) if is_convolution else None)
    match = re.fullmatch(r"(.*\.experts\.)(\d+)\.(\w+)\.weight", name)
    if not (match and match[3] in _FUSED and match[1] + _FUSED[match[3]][0] in files):
        raise UsageError(f"model.path: {blueprint.files.settings.path} lacks {name}. Give a complete model.")
    ending, section, sections = _FUSED[match[3]]
    fused = match[1] + ending
    shape = files[fused].shape
    if len(shape) != 3 or shape[0] != blueprint.config.num_moe_experts or shape[1] % sections:
        raise _misfit(blueprint, {fused: shape})
    rows = shape[1] // sections
    return Part(fused, shape, rows, section * rows, 0, (0, int(match[2])))


def _misfit(blueprint: Blueprint, shapes: Mapping[str, tuple[int, ...]]) -> UsageError:
    found = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
    path = blueprint.files.settings.path
    return UsageError(f"model.path: {path} has {found}, which does not fit its config. Give a consistent model.")
