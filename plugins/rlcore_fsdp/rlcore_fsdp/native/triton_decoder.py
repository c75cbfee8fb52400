"""Decodes with the Triton kernels, in one CUDA graph for each batch size where that is possible."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore import UsageError
from rlcore_fsdp.attention import Softmax
from rlcore_fsdp.native import kernels
from rlcore_fsdp.native.cache import PAGE, Cache, Entry, Pool, pages_for
from rlcore_fsdp.native.cached_pass import Block, forward
from rlcore_fsdp.recurrent.triton_ops import convolve_step, scan_step
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.triton_launch import cdiv
from rlcore_fsdp.triton_rows import width_of

_FIELDS = 6  # The number of fields in a row or a tile of the tables that the kernels read.
_PARTS = 8  # A row's context is split into at most this many parts, so that a few long ones still fill the GPU.
_BUSY_TILES = 16  # Prompts are split until there are about this many tiles.
_BUSY_ROWS = 32  # Samples' own tokens are split until there are about this many parts in all.
_PROMPT_PROGRAMS = 32  # For each KV head, this many programs share the tiles.


class TritonDecoder:
    """Runs decoding steps. Its inputs are copied into tables at fixed addresses, where a CUDA graph finds them."""

    def __init__(self, transformer: Transformer, cache: Cache, max_rows: int, compiled: bool, graphs: bool) -> None:
        self._transformer = transformer
        self._cache = cache
        self._compiled = compiled
        shapes = transformer.needs.attentions
        group = max((shape.heads // shape.key_heads for shape in shapes), default=1)
        # The sums of this many lines fit into registers.
        lines = 64 if all(shape.value_size <= 256 for shape in shapes) else 32
        self.rows_per_block = min(16, max(lines // group, 1))
        self._max_rows = max_rows
        self._capacity = max(_padded(max_rows), _BUSY_TILES + _BUSY_ROWS)
        self._ids = torch.zeros(self._capacity, dtype=torch.long, device=transformer.device)
        self._positions, self._state_slots = self._rows = self._ids.new_zeros(2, self._capacity, dtype=torch.int32)
        self._tables = {pool: self._rows.new_zeros(2 * self._capacity * _FIELDS + 2**18) for pool in cache.token_pools}
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._capturing = (torch.cuda.Stream(), torch.cuda.graph_pool_handle()) if graphs else None

    def __call__(self, ids: Tensor, blocks: list[Block]) -> Tensor:
        """Return the hidden state of one new token for each span of the blocks."""
        self._ids[: len(ids)] = ids
        self._upload(blocks)
        size = _padded(len(ids))
        if not self._capturing:
            hidden = self._forward(size)
        elif size not in self._graphs:
            hidden = self._run_and_capture(size, *self._capturing)
        else:
            graph, hidden = self._graphs[size]
            graph.replay()
        return hidden[: len(ids)]

    @torch.no_grad()
    def rehearse(self) -> None:
        """Run a step on padding rows at each size that has its own kernels. Call it under triton_launch.rehearsing."""
        for size in sorted({_padded(min(rows, self._max_rows)) for rows in (8, 32, 48, 64, 128, 512)}):
            self._forward(size)

    def drop_graphs(self) -> None:
        """Capture each CUDA graph again when it is next needed."""
        if self._graphs:
            self._stale = self._graphs  # The old graphs are kept, so that their memory pool stays alive.
            self._graphs = {}

    def attend(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Launch the kernel over the shared prompts, and then the one over each sample's own tokens."""
        (size, heads, key), (_, key_heads, value) = queries.shape, values.shape
        table = self._capacity * _FIELDS
        rows, *tiles, pages = self._tables[entry.pool].tensor_split([table, 2 * table, 2 * table + 1])
        out = queries.new_empty(size, heads, value)
        parts = [queries.new_empty(size, heads, _PARTS, width, dtype=torch.float32) for width in (value, 2)]
        common = (*parts, self._cache.anchor, entry.distances, rows)
        group = heads // key_heads
        shape = (key_heads, group, key, width_of(key), value, width_of(value), PAGE, _PARTS)
        reading = (pages, entry.pool.ring_if_any, softmax.scale, softmax.cap, *shape)
        is_fp8 = entry.pool.is_fp8
        for_prompts, for_own = _launch_options(key_heads * size, group, key, value, queries.itemsize, is_fp8)
        for_prompts["FP8"] = for_own["FP8"] = is_fp8
        kernels.attend_to_prompts[key_heads, _PROMPT_PROGRAMS](
            queries, *common, *tiles, *reading, width_of(self.rows_per_block * group), **for_prompts
        )
        kernels.attend_to_own[key_heads, size](
            queries, keys, values, softmax.sinks, out, *common, *reading, width_of(group), **for_own
        )
        return out

    def convolve(self, entry: Entry, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve one token for each row, and update the cached inputs in place."""
        return convolve_step(*self._state_of(entry, len(inputs)), inputs, weight)

    def scan(self, entry: Entry, *inputs: Any) -> Tensor:
        """Advance each row's recurrent state by one token, in place."""
        return scan_step(*self._state_of(entry, len(inputs[0])), *inputs)

    def _state_of(self, entry: Entry, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._cache.anchor.view(torch.uint8), entry.distances, self._state_slots[:rows]

    def _upload(self, blocks: list[Block]) -> None:
        """Copy this step's tables to the device. Rows of zeros pad the batch, and write to page 0."""
        spans = [span for block in blocks for span in block.spans]
        prompts = np.array([(block.prompt.length, block.prompt.shift) for block in blocks])
        starts, shifts = np.repeat(prompts, [len(block.spans) for block in blocks], 0).T
        positions = starts + np.array([span.length for span in spans]) - 1
        rows = np.zeros((2, self._capacity), np.int32)
        rows[0, : len(spans)] = positions + shifts
        if self._transformer.needs.has_state:
            rows[1, : len(spans)] = self._cache.state_slots(spans)
        _copy(rows, self._rows)
        for pool, held in self._tables.items():
            table = self._describe(pool, blocks, starts, positions)
            if len(table) > len(held):
                self._tables[pool] = held = held.new_zeros(2 * len(table) + 2**18)
                self.drop_graphs()
            _copy(table, held[: len(table)])

    def _describe(self, pool: Pool, blocks: list[Block], starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the rows, the tiles, the number of tiles and the page tables, in one array."""
        assert pool.window
        tiles: list[int] = []  # first row, rows, start in pages, begin, end, part
        tables: list[int] = []  # for each row, its start in pages
        counts: list[int] = []  # and its number of parts
        covered = np.zeros(len(positions), np.int64)  # and how many of its own tokens those parts cover
        pages = [0]
        prompt_parts = min(max(_BUSY_TILES // len(blocks), 1), _PARTS)
        own_parts = 1 if pool.window.size else _BUSY_ROWS // len(positions)
        for block in blocks:
            parts = _cut(block.prompt.length, prompt_parts)
            for part, (begin, end) in enumerate(parts):
                tiles += (len(tables), len(block.spans), len(pages), begin, end, part)
            pages += block.prompt.pages[pool]
            counts += [len(parts)] * len(block.spans)
            for span in block.spans:
                row = len(tables)
                tables.append(len(pages))
                if own_parts > 1:  # The kernel over prompts reads all but the last part.
                    for begin, end in _cut(span.length - 1, min(own_parts, _PARTS + 1 - len(parts)))[:-1]:
                        tiles += (row, 1, len(pages), begin, end, counts[row])
                        counts[row] += 1
                        covered[row] = end
                pages += span.pages[pool]
        # The first position that a row sees, its earlier own tokens, the two above, and the first own token to read.
        earliest = pool.window.earliest(positions)
        rows = np.column_stack([earliest, positions - starts, tables, counts, np.maximum(earliest - starts, covered)])
        size = self._capacity * _FIELDS
        table = np.zeros(2 * size + 1 + len(pages), np.int32)
        table[:size].reshape(-1, _FIELDS)[: len(rows), : rows.shape[1]] = rows
        for start, values in ((size, tiles), (2 * size, [len(tiles) // _FIELDS, *pages])):
            table[start : start + len(values)] = np.fromiter(values, np.int32, len(values))
        return table

    def _forward(self, size: int) -> Tensor:
        positions = self._positions[:size].long()
        return forward(self._transformer, self._cache, self._ids[:size], positions, self, self._compiled)

    def _run_and_capture(self, size: int, stream: torch.cuda.Stream, pool: tuple) -> Tensor:
        """Run the step, and then capture its CUDA graph. A replay now would advance the recurrent states again."""
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            hidden = self._forward(size)
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            self._graphs[size] = graph, self._forward(size)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return hidden


def require_fp8(device: torch.device) -> None:
    """Refuse a GPU for which Triton has no e4m3."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise UsageError(
            "rollout.kv_cache_dtype=fp8 needs a GPU of compute capability 8.9 or later, such as an L40S or an H100. "
            f"This one has {capability[0]}.{capability[1]}. Set rollout.kv_cache_dtype=auto."
        )


def _launch_options(
    programs: int, group: int, key: int, value: int, itemsize: int, is_fp8: bool
) -> list[dict[str, int]]:
    """Return the launch options of the kernel over prompts, and of the kernel over the samples' own tokens."""
    token_bytes = (width_of(key) + width_of(value)) * itemsize
    if (key, value, itemsize) == (128, 128, 2) and group <= 16:  # the usual heads, tuned on Hopper
        for_prompts = (64, 2, 5) if programs >= 2048 and group <= 2 and not is_fp8 else (64, 4, 5)
        # The fewer the programs, the faster each must read.
        for_own = (32, 1, 2) if programs >= 512 else (32, 2, 5) if programs > 256 else (64, 4, 5)
        chosen = for_prompts, (64, 1, 2) if is_fp8 and programs >= 512 else for_own
    elif token_bytes <= 512:
        chosen = (64, 4, 3), (64, 2, 3)
    else:  # within the smallest shared memory
        step, stages = (32, 3) if token_bytes <= 1024 else (16, 2)
        chosen = (step, 8, stages), (step, 4, stages)
    return [dict(zip(("STEP", "num_warps", "num_stages"), each, strict=True)) for each in chosen]


def _cut(length: int, parts: int) -> list[tuple[int, int]]:
    """Cut a span into at most this many ranges, which start at a page and are not too short to be worth a program."""
    stride = max(-(-pages_for(length) // parts), 2) * PAGE
    return [(begin, min(begin + stride, length)) for begin in range(0, length, stride)]


def _copy(values: np.ndarray, target: Tensor) -> None:
    """Copy values into a tensor, without waiting for the work that its device has queued."""
    source = torch.from_numpy(values)
    target.copy_(source if target.is_cpu else source.pin_memory(), non_blocking=True)


def _padded(rows: int) -> int:
    unit = 8 if rows <= 16 else 16 if rows <= 64 else 32
    return cdiv(rows, unit) * unit
