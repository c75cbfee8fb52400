"""Computes the attention of new tokens that follow cached ones, in one Triton launch for all of a pass's blocks."""
# mypy: allow-untyped-defs

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.attention import Softmax
from rlcore_fsdp.native.cache import PAGE, Entry, Pool
from rlcore_fsdp.native.cached_pass import Block
from rlcore_fsdp.native.kernels import scan_pages
from rlcore_fsdp.triton_launch import Kernel, gpu
from rlcore_fsdp.triton_rows import LOG2_E, capped, load_rows, softmax_step, store_rows, width_of

_TILE = 64  # tokens


class PagedPrefill:
    """Holds the tables of one pool, for blocks of one span each."""

    def __init__(self, pool: Pool, blocks: list[Block], device: torch.device) -> None:
        assert pool.window
        self._ring = pool.ring_if_any
        tiles = []  # first row, last row + 1, the block's first row, and for each of its spans: start in pages, length
        limits = []  # For each token, the first position and the last row that it sees.
        pages = [0]
        first = 0
        for block in blocks:
            (span,) = block.spans
            cached = span.length - block.new
            spans = [len(pages), block.prompt.length, len(pages) + len(block.prompt.pages[pool]), cached]
            pages += block.prompt.pages[pool] + span.pages[pool]
            stop = first + block.new
            tiles += [[start, min(start + _TILE, stop), first, *spans] for start in range(first, stop, _TILE)]
            ahead = block.ahead if block.ahead is not None and pool.window.whole_images else 0
            positions = span.start + cached + np.arange(block.new)
            limits.append(np.column_stack([pool.window.earliest(positions), np.arange(first, stop) + ahead]))
            first = stop
        self._tiles = len(tiles)
        tables = (tiles, np.concatenate(limits), pages)
        self._tables = [to_device(np.array(table, np.int32), device) for table in tables]

    def __call__(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Attend for heads of [tokens, heads, size]. The caller stores the new keys and values afterwards."""
        (tokens, heads, key), (_, key_heads, value) = queries.shape, values.shape
        out = queries.new_empty(tokens, heads, value)
        group = heads // key_heads
        cached = entry.tensors if entry.pool.is_fp8 else [*entry.tensors, None]  # Only FP8 has scales.
        options = _launch_options(group, width_of(max(key, value)) * queries.itemsize)
        _attend[heads // options["PACK"], self._tiles, _TILE // options["TOKENS"]](
            queries, keys.contiguous(), values.contiguous(), softmax.sinks, out, *cached, *self._tables, self._ring,
            softmax.scale, softmax.cap, key_heads, group, key, width_of(key), value, width_of(value), PAGE, **options,
        )  # fmt: skip
        return out


def _launch_options(group: int, row_bytes: int) -> dict[str, int]:
    """A program has TOKENS tokens of PACK heads. The larger a head, the fewer of them fit into shared memory."""
    if row_bytes <= 256 and group % 2 == 0 and gpu().is_hopper_or_later:
        # The limit on registers lets two programs share a multiprocessor.
        return {"TOKENS": 64, "PACK": 2, "STEP": 32, "num_warps": 8, "num_stages": 7, "NEW_STAGES": 3, "maxnreg": 128}
    if row_bytes <= 256:
        chosen = (64, 1, 64, 4, 3, 2) if group % 2 else (32, 2, 64, 4, 3, 2)
    else:
        chosen = (32, 1, 32, 4, 2, 2) if row_bytes <= 512 else (16, 1, 16, 4, 1, 1)
    return dict(zip(("TOKENS", "PACK", "STEP", "num_warps", "num_stages", "NEW_STAGES"), chosen, strict=True))


@Kernel
@triton.jit(do_not_specialize=["ring"])
def _attend(
    queries, new_keys, new_values, sinks, out, keys, values, scales, tiles, limits, pages, ring, scale,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE: tl.constexpr, VALUE_WIDTH: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, PACK: tl.constexpr,
    STEP: tl.constexpr, NEW_STAGES: tl.constexpr,
):  # fmt: skip
    LINES: tl.constexpr = TOKENS * PACK
    line = tl.arange(0, LINES)
    query_head = tl.program_id(0) * PACK + line // TOKENS
    head = tl.program_id(0) * PACK // GROUP
    tile = tiles + tl.program_id(1) * 7
    row = tl.load(tile) + tl.program_id(2) * TOKENS + line % TOKENS
    valid = row < tl.load(tile + 1)
    at = row.to(tl.int64) * HEADS * GROUP + query_head
    q = load_rows(queries + at * KEY, valid, KEY, KEY_WIDTH)
    earliest = tl.load(limits + row * 2, valid, 2**30)  # It is counted from the start of the span that is being read.
    latest = tl.load(limits + row * 2 + 1, valid, -1)
    top = tl.full([LINES], -1e30, tl.float32)
    total = tl.zeros([LINES], tl.float32)
    if sinks is not None:
        top = tl.load(sinks + query_head).to(tl.float32) * LOG2_E
        total += 1.0
    sums = tl.zeros([LINES, VALUE_WIDTH], tl.float32)

    for span in range(2):
        length = tl.load(tile + 4 + 2 * span)
        top, total, sums = scan_pages(
            q, top, total, sums, keys + head * KEY, values + head * VALUE,
            None if scales is None else scales + head * 2 * PAGE, pages + tl.load(tile + 3 + 2 * span), ring,
            tl.maximum(tl.min(earliest), 0), length, earliest, scale,
            CAP, HEADS, KEY, KEY_WIDTH, VALUE, VALUE_WIDTH, PAGE, STEP,
        )  # fmt: skip
        earliest -= length

    first = tl.load(tile + 2)
    end = tl.max(latest) + 1
    # This loop spends no pipeline stage on page lookups. The kernel's stages would take too much shared memory.
    for start in tl.range(first + tl.maximum(tl.min(earliest), 0), end, STEP, num_stages=NEW_STAGES):
        index = start + tl.arange(0, STEP)
        slots = index.to(tl.int64) * HEADS + head
        k = load_rows(new_keys + slots * KEY, index < end, KEY, KEY_WIDTH)
        v = load_rows(new_values + slots * VALUE, index < end, VALUE, VALUE_WIDTH)
        visible = (index[None, :] <= latest[:, None]) & (index[None, :] - first >= earliest[:, None])
        products = capped(tl.dot(q, tl.trans(k), input_precision="ieee"), scale, CAP)[0]
        products = tl.where(visible, products, float("-inf"))
        weights, shrink, top, total = softmax_step(products, scale * LOG2_E, top, total)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
    total = tl.where(valid, total, 1.0)
    store_rows(out + at * VALUE, valid, (sums / total[:, None]).to(out.dtype.element_ty), VALUE, VALUE_WIDTH)
