"""Decodes with the Triton kernels, as one captured graph for each size of batch where that is possible."""

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from rlcore.batches import to_device
from rlcore_fsdp.native import kernels
from rlcore_fsdp.native.cache import PAGE, Cache, pages_for
from rlcore_fsdp.native.paged_attention import Block, forward
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.triton_rows import width_of

_FIELDS = 6  # of a row or a tile in the tables below, as the kernels read them
_PARTS = 8  # into which a prompt is cut at most, so that a few long ones still fill the device
_BUSY_TILES = 16  # enough for that
_NO_WINDOW = 2**30


class TritonDecoder:
    def __init__(self, transformer: Transformer, cache: Cache, max_rows: int, compiled: bool, graphs: bool) -> None:
        self._transformer, self._cache, self._compiled = transformer, cache, compiled
        group = max(shape.heads // shape.key_heads for shape in transformer.attention_shapes)
        self.rows_per_block = min(16, max(64 // group, 1))
        self._capacity = max(_padded(max_rows), _BUSY_TILES)
        self._ids = torch.zeros(self._capacity, dtype=torch.long, device=transformer.device)
        self._tables = self._ids.new_zeros(0, dtype=torch.int32)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._capturing = (torch.cuda.Stream(), torch.cuda.graph_pool_handle()) if graphs else None
        is_nvidia = transformer.device.type == "cuda" and not torch.version.hip
        self._overlaps = is_nvidia and torch.cuda.get_device_capability() >= (9, 0)

    def __call__(self, ids: Tensor, blocks: list[Block]) -> Tensor:
        """The hidden states of one new token for each span of the blocks."""
        tables, size = self._describe(blocks), _padded(len(ids))
        if len(tables) > len(self._tables):
            self._tables = self._tables.new_zeros(2 * len(tables) + 2**18)
            self._stale, self._graphs = self._graphs, {}  # kept, so that their memory pool lives on
        self._tables[: len(tables)] = to_device(tables, ids.device)
        self._ids[: len(ids)] = ids
        if not self._capturing:
            return self._forward(size)[: len(ids)]
        if size not in self._graphs:
            self._graphs[size] = self._capture(size, *self._capturing)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[: len(ids)]

    def _describe(self, blocks: list[Block]) -> np.ndarray:
        """Rows, tiles, their number and pages, in one array. Rows of zeros pad the batch, and write to page 0."""
        rows: list[int] = []  # position, earlier own tokens, start in pages, parts, rotary position
        tiles: list[int] = []  # first row, rows, start in pages, begin, end, part
        pages, most_parts = [0], min(max(_BUSY_TILES // len(blocks), 1), _PARTS)
        for block in blocks:
            length, shift = block.prompt.length, block.prompt.shift
            stride = max(-(-pages_for(length) // most_parts), 2) * PAGE
            first, parts = len(rows) // _FIELDS, -(-length // stride)
            for part in range(parts):
                tiles += first, len(block.spans), len(pages), part * stride, min((part + 1) * stride, length), part
            pages += block.prompt.pages
            for span in block.spans:
                earlier = span.length - 1
                rows += length + earlier, earlier, len(pages), parts, length + earlier + shift, 0
                pages += span.pages
        size = self._capacity * _FIELDS
        tables = np.zeros(2 * size + 1 + len(pages), np.int32)
        for start, values in ((0, rows), (size, tiles), (2 * size, [len(tiles) // _FIELDS, *pages])):
            tables[start : start + len(values)] = np.fromiter(values, np.int32, len(values))
        return tables

    def _forward(self, size: int) -> Tensor:
        positions = self._tables[4 : size * _FIELDS : _FIELDS].long()
        return forward(self._transformer, self._ids[:size], positions, self._attend, self._compiled)

    def _capture(self, size: int, stream: torch.cuda.Stream, pool: tuple) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._forward(size)  # compiles. Storing a token twice does no harm.
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            hidden = self._forward(size)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph, hidden

    def _attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int) -> Tensor:
        (size, heads, key), (_, key_heads, value) = queries.shape, values.shape
        table = self._capacity * _FIELDS
        rows, *tiles, pages = self._tables.tensor_split([table, 2 * table, 2 * table + 1])
        out = queries.new_empty(size, heads, value)
        parts = [queries.new_empty(size, heads, _PARTS, width, dtype=torch.float32) for width in (value, 2)]
        common = (*parts, self._cache.anchor, self._cache.distances[layer], rows)
        group, window = heads // key_heads, window or _NO_WINDOW
        shape = (key_heads, group, key, width_of(key), value, width_of(value), PAGE, _PARTS)
        for_prompts, for_own = _launch_options(key_heads * size, group, key, value, queries.itemsize)
        for_prompts["OVERLAP"] = for_own["OVERLAP"] = self._overlaps
        for_own |= {"launch_pdl": True} if self._overlaps else {}
        kernels.attend_to_prompts[key_heads, 2 * _BUSY_TILES](
            queries, *common, *tiles, pages, scale, window, *shape, width_of(self.rows_per_block * group), **for_prompts
        )
        kernels.attend_to_own[key_heads, size](
            queries, keys, values, out, *common, pages, scale, window, *shape, width_of(group), **for_own
        )
        return out


def _launch_options(programs: int, group: int, key: int, value: int, itemsize: int) -> list[dict[str, int]]:
    """For the kernel over prompts, and for the one that has that many programs over their own tokens."""
    if (key, value, itemsize) == (128, 128, 2) and group <= 16:  # the usual heads, tuned on an H100
        chosen = (64, 4, 5), (32, 1, 3) if programs >= 512 else (64, 4, 5)  # few programs must each read faster
    else:
        page_bytes = PAGE * (width_of(key) + width_of(value)) * itemsize
        stages = 2 if page_bytes <= 2**15 else 1  # for the smallest shared memory
        chosen = (64, 4, stages), (64, 2, stages)
    return [dict(zip(("STEP", "num_warps", "num_stages"), each, strict=True)) for each in chosen]


def _padded(rows: int) -> int:
    return max(next_power_of_2(rows), 8) if rows <= 32 else -(-rows // 32) * 32
