"""Attention over the cache in plain torch, and the operator through which a compiled layer reaches it."""

import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.attention import Layout, masked_attention
from rlcore_fsdp.encoder import MediaInputs
from rlcore_fsdp.native.cache import Cache, Span
from rlcore_fsdp.packing import Tree
from rlcore_fsdp.transformer import Transformer

# (layer, queries, keys, values, scale, window or 0), each [tokens, heads, size], to [tokens, heads, size]
PagedAttention = Callable[[int, Tensor, Tensor, Tensor, float, int], Tensor]

_current = threading.local()


def forward(
    transformer: Transformer,
    ids: Tensor,
    positions: Tensor,
    attend: PagedAttention,
    compiled: bool,
    media: MediaInputs | None = None,
) -> Tensor:
    """The hidden states of new tokens, whose keys and values `attend` stores."""
    _current.attend, _current.layers = attend, itertools.count()
    try:
        return transformer.packed(ids, positions, _Opaque, compiled, media=media)
    finally:
        _current.attend = None


@dataclass
class Block:
    """Spans after a common prompt, the last `new` tokens of each of which are computed now."""

    prompt: Span
    spans: list[Span]
    new: int


class TorchAttention:
    """For blocks that lie one after another in the row. Each reads its prompt once."""

    def __init__(self, cache: Cache, blocks: list[Block], tree_attention: Any = None) -> None:
        self._cache, self._device = cache, cache.anchor.device
        self._blocks = [_Keys(block) for block in blocks]
        self._masks: dict[int, list[tuple[Tensor, Tensor] | None]] = {}
        self._slots = to_device(np.concatenate([keys.slots[keys.new] for keys in self._blocks]), self._device)
        rotary = [keys.positions[keys.new] + b.prompt.shift for keys, b in zip(self._blocks, blocks, strict=True)]
        self.positions = to_device(np.concatenate(rotary), self._device)
        self._at_once: Layout | None = None
        if tree_attention and all(keys.are_all_new for keys in self._blocks):
            tree = Tree.of_lengths([len(keys.new) for keys in self._blocks])
            self._at_once = functools.cache(functools.partial(tree_attention, tree, self._device))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
        pools = self._cache.pools(layer)
        for pool, new in zip(pools, (keys, values), strict=True):
            pool.index_copy_(0, self._slots, new.to(pool.dtype))
        if self._at_once:
            q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
            return self._at_once(window)(q, k, v, scale)[0]
        if window not in self._masks:
            self._masks[window] = [block.mask(window, self._device) for block in self._blocks]
        sizes, parts = [len(block.new) for block in self._blocks], []
        for mask, *inputs in zip(self._masks[window], *(x.split(sizes) for x in (queries, keys, values)), strict=True):
            if mask:
                inputs[1:] = (pool.index_select(0, mask[0]) for pool in pools)
            q, k, v = (x.transpose(0, 1)[None] for x in inputs)
            parts.append(masked_attention(q, k, v, scale, mask[1] if mask else None)[0])
        return torch.cat(parts).contiguous()


class _Keys:
    def __init__(self, block: Block) -> None:
        spans = [block.prompt, *block.spans]
        lengths = [span.length for span in spans]
        self.slots = np.concatenate([span.slots() for span in spans])
        self.positions = np.concatenate([span.start + np.arange(span.length) for span in spans])
        self.owners = np.repeat(np.arange(len(spans)), lengths)
        self.new = (np.cumsum(lengths)[1:, None] + np.arange(-block.new, 0)).ravel()
        self.are_all_new = len(self.new) == len(self.slots) and self.owners[-1] == 1  # and of one span

    def mask(self, window: int, device: torch.device) -> tuple[Tensor, Tensor] | None:
        """The slots to read, and who sees them. None where that is plain causal attention among the new tokens."""
        if self.are_all_new and not 0 < window < len(self.new):
            return None
        distance = self.positions[self.new, None] - self.positions
        visible = (distance >= 0) & ((self.owners == 0) | (self.owners == self.owners[self.new, None]))
        if window:
            visible &= distance < window
        seen = visible.any(0)
        return to_device(self.slots[seen], device), to_device(visible[:, seen], device)


class _Opaque:
    def __init__(self, window: int | None) -> None:
        self.window = window or 0

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (queries, keys, values))
        return _attend(q, k, v, scale, self.window)[None]


@torch.library.custom_op("rlcore_fsdp::paged_attention", mutates_args=())
def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    # Layers are told apart by the order of their calls, since an index would compile each one anew.
    return _current.attend(next(_current.layers), queries, keys, values, scale, window)


@_attend.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])
