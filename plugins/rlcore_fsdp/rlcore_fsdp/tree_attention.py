"""Computes attention over a prefix tree, with the device's kernel, flex_attention or plain torch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from rlcore.batches import to_device
from rlcore.contracts import Device, DeviceCapability, supports
from rlcore.fused_ops import fused_ops_of
from rlcore.runtime import many_variants
from rlcore_fsdp.attention import Attention, Softmax, Window, masked_attention
from rlcore_fsdp.needs import AttentionShape
from rlcore_fsdp.packing import Tree

_BLOCK = 128  # tokens


class BlockedAttention:
    """Attends in plain torch, one block of queries at a time, to the keys that any of them sees."""

    @staticmethod
    def padded_size(tokens: int, ranks: int) -> int:
        """Round the row's length up to a multiple of the number of ranks."""
        return -(-tokens // ranks) * ranks

    def __init__(self, tree: Tree, device: torch.device, window: Window) -> None:
        self.blocks = []
        earliest = window.earliest(tree.positions)
        latest = tree.latest(window.whole_images)
        for start in range(0, len(tree), _BLOCK):
            queries = np.arange(start, min(start + _BLOCK, len(tree)))[:, None]
            keys = np.flatnonzero(tree.ends[: latest[queries].max() + 1] > start)
            visible = (keys <= latest[queries]) & (queries < tree.ends[keys])
            visible &= tree.positions[keys] >= earliest[queries]
            seen = visible.any(0)
            self.blocks.append((to_device(keys[seen], device), to_device(visible[:, seen], device)))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Attend block by block, under the masks that were built from the tree."""
        parts = [
            masked_attention(block, keys.index_select(2, seen), values.index_select(2, seen), softmax, visible)
            for block, (seen, visible) in zip(queries.split(_BLOCK, 2), self.blocks, strict=True)
        ]
        return torch.cat(parts, 1)


@dataclass
class SegmentedAttention:
    """Attends with a device's packed_attention op. A segment's keys are its own and those of its ancestors."""

    op: Callable[..., Tensor]

    padded_size = staticmethod(BlockedAttention.padded_size)

    def __call__(self, tree: Tree, device: torch.device, window: Window) -> Attention:
        """Return the attention for one tree, or BlockedAttention if a path is longer than the window."""
        starts, stops = tree.segments()
        paths = [np.flatnonzero(tree.ends[:stop] >= stop) for stop in stops]
        counts = (stops - starts).tolist(), [len(path) for path in paths]
        if 0 < window.size < max(counts[1]):
            return BlockedAttention(tree, device, window)
        seen = to_device(np.concatenate(paths), device)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
            q, k, v = (heads[0].transpose(0, 1) for heads in (queries, keys, values))
            return self.op(q, k.index_select(0, seen), v.index_select(0, seen), softmax.scale, *counts)[None]

        if len(seen) == len(tree):
            return attend
        # Kept for the backward pass, the copies of a shared prefix would outgrow the budget of tokens.
        return functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)


class FlexAttention:
    """Attends with flex_attention. It holds only tensors, so one compiled layer serves trees of every size."""

    compiles = True

    @staticmethod
    def padded_size(tokens: int, ranks: int) -> int:
        """Round the row's length up to whole blocks that the ranks can divide."""
        unit = math.lcm(_BLOCK, ranks)
        return -(-max(tokens, _BLOCK + 1) // unit) * unit  # A single block would need a separate compilation.

    def __init__(self, tree: Tree, device: torch.device, window: Window) -> None:
        ends, positions = tree.ends.reshape(-1, _BLOCK), tree.positions.reshape(-1, _BLOCK)
        key = np.arange(len(ends))
        query = key[:, None]
        some = (key <= query) & (ends.max(1) > query * _BLOCK)
        full = (key < query) & (ends.min(1) >= (query + 1) * _BLOCK)
        some &= positions.max(1) >= window.earliest(positions.min(1))[:, None]
        full &= positions.min(1) >= window.earliest(positions.max(1))[:, None]

        def dynamic(array: np.ndarray, *dims: int) -> Tensor:
            tensor = to_device(np.ascontiguousarray(array, np.int32), device)
            for dim in dims:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
            return tensor

        self.window = window.size
        self.ends = dynamic(tree.ends, 0)
        self.positions = dynamic(tree.positions, 0)
        self.tables: list[Tensor] = []  # in the order of BlockMask's arguments
        for blocks in (some & ~full, full, (some & ~full).T, full.T):
            listed = np.argsort(~blocks, axis=1, kind="stable")
            self.tables += [dynamic(blocks.sum(1)[None, None], 2), dynamic(listed[None, None], 2, 3)]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Attend inside the caller's compiled graph, or else in a separately compiled function."""
        if torch.compiler.is_compiling():
            return self._attend(queries, keys, values, softmax.scale)
        for tensor in (queries, keys, values):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        with many_variants():  # flex_attention has no kernel until it is compiled
            return _compiled()(self, queries, keys, values, softmax.scale)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        window, ends, positions = self.window, self.ends, self.positions

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            ancestor = (key <= query) & (query < ends[key])
            return ancestor & (positions[query] - positions[key] < window) if window else ancestor

        mask = BlockMask((queries.shape[2], keys.shape[2]), *self.tables, (_BLOCK, _BLOCK), visible)  # type: ignore
        options: Any = {"IS_DIVISIBLE": True}  # The compiler cannot infer this for a dynamic size.
        out = flex_attention(queries, keys, values, None, mask, scale, enable_gqa=True, kernel_options=options)
        return out.transpose(1, 2)


@functools.cache
def _compiled() -> Any:
    return torch.compile(FlexAttention._attend, dynamic=False)


def attention_kind(device: Device, shapes: Sequence[AttentionShape]) -> Any:
    """Return the fastest attention on this device that supports all these layers."""
    windows = [shape.window for shape in shapes]
    is_plain = all(shape.has_plain_softmax for shape in shapes) and not any(w.whole_images for w in windows)
    if is_plain and (op := fused_ops_of(device).packed_attention):
        return SegmentedAttention(op)
    if supports(device, DeviceCapability.TRITON):
        from rlcore_fsdp.triton_attention import TritonAttention

        return TritonAttention
    has_flex_heads = all(16 <= size <= 256 for shape in shapes for size in (shape.key_size, shape.value_size))
    if (
        is_plain
        and has_flex_heads
        and not any(w.is_chunk for w in windows)
        and supports(device, DeviceCapability.FLEX_ATTENTION)
    ):
        return FlexAttention
    return BlockedAttention
