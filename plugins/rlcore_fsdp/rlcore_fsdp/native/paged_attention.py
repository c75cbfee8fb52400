"""Computes attention over the paged KV cache in plain torch, or hands a prefill to the Triton kernels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.attention import Softmax, masked_attention
from rlcore_fsdp.native import fp8
from rlcore_fsdp.native.cache import PAGE, Entry, Pool
from rlcore_fsdp.native.cached_pass import Block
from rlcore_fsdp.packing import Ints, Tree


class PagedAttention:
    """Serves one pool's layers, for blocks that follow one another in the row. Each block reads its prompt once."""

    def __init__(self, pool: Pool, blocks: list[Block], device: torch.device, tree_attention: Any = None) -> None:
        """Plan the reads and writes. With `tree_attention`, Triton kernels prefill all blocks in one call."""
        sizes = [block.new * len(block.spans) for block in blocks]
        self._sizes = sizes
        self._calls: Counter[Entry] = Counter()
        self._at_once = None
        self._prefill = None
        self._round_heads = fp8.round_heads
        if tree_attention and pool.is_fp8:
            from rlcore_fsdp.native import triton_fp8

            self._round_heads = triton_fp8.round_heads
        if tree_attention and all(map(_starts_afresh, blocks)):
            ahead = np.concatenate([_ahead(block) for block in blocks])
            self._at_once = tree_attention(replace(Tree.of_lengths(sizes), ahead=ahead), device, pool.window)
        elif tree_attention:
            from rlcore_fsdp.native.paged_prefill import PagedPrefill

            self._prefill = PagedPrefill(pool, blocks, device)
        else:
            self._readers = [_Reader(pool, block, device) for block in blocks]

        # If there are more new tokens than the ring buffer holds, only the last are stored.
        rows = []
        stored = []
        end = 0
        for block in blocks:
            count = min(block.new, pool.ring * PAGE)
            for span in block.spans:
                end += block.new
                rows.append(np.arange(end - count, end))
                stored.append((span, span.length - count, span.length))
        self._slots = to_device(pool.slots(stored), device)
        self._rows = to_device(np.concatenate(rows), device) if len(self._slots) < end else None

    def __call__(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Attend for the new tokens, whose heads are [tokens, heads, size], and cache their keys and values."""
        # New tokens are rounded before they are attended to, so it does not matter which pass computed a token.
        keys, values, *stored = self._rounded(entry, keys, values, queries.dtype)
        if self._at_once:
            out = self._at_once(*(x.transpose(0, 1)[None] for x in (queries, keys, values)), softmax)[0]
        elif self._prefill:
            out = self._prefill(entry, queries, keys, values, softmax)
        else:
            parts = zip(self._readers, *(x.split(self._sizes) for x in (queries, keys, values)), strict=True)
            out = torch.cat([reader.attend(entry, *heads, softmax) for reader, *heads in parts])
        self._calls[entry] += 1
        # Write last, since a ring buffer may overwrite what another layer reads.
        if self._calls[entry] == entry.readers:
            self._write(entry, stored)
        return out.contiguous()

    def store(self, entry: Entry, keys: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        """Cache the new tokens' keys and values without attending. `dtype` is the compute dtype."""
        self._write(entry, self._rounded(entry, keys, values, dtype)[2:])

    def _rounded(self, entry: Entry, keys: Tensor, values: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the keys and values as attention is to see them, followed by the tensors that the cache stores."""
        if entry.pool.is_fp8:
            return self._round_heads(keys.to(dtype), values.to(dtype))
        return [keys.to(entry.tensors[0].dtype), values.to(entry.tensors[1].dtype)] * 2

    def _write(self, entry: Entry, stored: Sequence[Tensor]) -> None:
        entry.write(self._slots, [new if self._rows is None else new.index_select(0, self._rows) for new in stored])


class _Reader:
    """Holds the mask of one block's new tokens over the KV cache and over each other."""

    def __init__(self, pool: Pool, block: Block, device: torch.device) -> None:
        assert pool.window
        spans = [block.prompt, *block.spans]
        lengths = np.array([span.length for span in spans])
        positions = np.concatenate([np.arange(span.start, span.start + span.length) for span in spans])
        slots = pool.slots((span, 0, span.length) for span in spans)
        owners = np.repeat(np.arange(len(spans)), lengths)
        new = (lengths.cumsum()[1:, None] + np.arange(-block.new, 0)).ravel()

        earliest = pool.window.earliest(positions[new])
        latest = positions[new] + _ahead(block) * pool.window.whole_images
        self._is_causal = _starts_afresh(block) and not earliest.any() and np.array_equal(latest, positions)
        visible = (earliest[:, None] <= positions) & (positions <= latest[:, None])
        visible &= (owners == 0) | (owners == owners[new, None])
        seen = visible.any(0)
        self._slots = to_device(slots[seen], device)
        # These are the new tokens' indices among the visible ones.
        self._new = to_device(seen.cumsum()[new] - 1, device)
        self._visible = to_device(visible[:, seen], device)

    def attend(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        if self._is_causal and softmax.is_plain:
            q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=softmax.scale, enable_gqa=True)
            return out[0].transpose(0, 1)
        cached = entry.read(self._slots)
        if entry.pool.is_fp8:
            cached = fp8.dequantise(cached, keys.dtype)
        keys = cached[0].index_copy_(0, self._new, keys)
        values = cached[1].index_copy_(0, self._new, values)
        q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
        return masked_attention(q, k, v, softmax, self._visible)[0]


def _starts_afresh(block: Block) -> bool:
    return not block.prompt.length and [span.length for span in block.spans] == [block.new]


def _ahead(block: Block) -> Ints:
    return np.zeros(block.new * len(block.spans), np.int64) if block.ahead is None else block.ahead
