"""Attention over a prefix tree on the Triton kernels, as an operator that a compiled layer can call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp import tree_kernels as kernels
from rlcore_fsdp.packing import Ints, Tree
from rlcore_fsdp.triton_rows import width_of

_TILE = 64  # tokens
_JOBS, _SHORTEST_JOB = 128, 512  # A prompt's keys are seen by a whole group, which is too much for one program.


class TritonAttention:
    """Holds only plain tensors, so that a layer compiled around it serves trees of every size."""

    compiles = True

    @staticmethod
    def padded_size(tokens: int, ranks: int) -> int:
        return -(-max(tokens, 2) // ranks) * ranks  # a single token would compile apart

    def __init__(self, tree: Tree, device: torch.device, window: int | None) -> None:
        starts, stops = tree.segments()
        # In depth-first order, a token's parent is the last one before it whose position is lower.
        parents, path = [], np.zeros(len(tree) + 1, np.int64) - 1
        for start, stop in zip(starts, stops, strict=True):
            depth = tree.positions[start]
            parents.append(path[depth])
            path[depth + 1 : depth + 1 + stop - start] = np.arange(start, stop)
        # position, end, the segment's first token, and that one's parent or -1
        nodes = np.column_stack([tree.positions, tree.ends, *np.repeat([starts, parents], stops - starts, 1)])
        tiles = _cut(starts, stops, _TILE)[1]
        self.window, self.tables = window or 0, list[Tensor]()
        for table in (nodes, tiles, *_jobs(tree, tiles, window)):
            # Flat, and so never of size 0 or 1, which the compiler treats as cases of their own.
            self.tables.append(to_device(table.astype(np.int32).ravel(), device))
            torch._dynamo.maybe_mark_dynamic(self.tables[-1], 0)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        q, k, v = (heads[0].transpose(0, 1).contiguous() for heads in (queries, keys, values))
        return _attend(q, k, v, self.tables, scale, self.window)[0][None]


def _cut(starts: Ints, stops: Ints, size: int) -> tuple[Ints, Ints]:
    """Ranges into pieces of that size at most: which range each is of, and its start and stop."""
    counts = -(-(stops - starts) // size)
    owners = np.repeat(np.arange(len(starts)), counts)
    begins = starts[owners] + size * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
    return owners, np.column_stack([begins, np.minimum(begins + size, stops[owners])])


def _jobs(tree: Tree, tiles: Ints, window: int | None) -> tuple[Ints, Ints]:
    """For key_gradients, and the sums for add_parts."""
    starts, ends = tiles[:, 0], tree.ends[tiles[:, 0]]
    for index, (start, stop) in enumerate(tiles if window else ()):
        near = tree.positions[start : ends[index]] - tree.positions[stop - 1] < window
        ends[index] = start + np.flatnonzero(near)[-1] + 1
    owners, queries = _cut(starts, ends, max((ends - starts).sum() // _JOBS // _TILE * _TILE, _SHORTEST_JOB))
    counts = np.bincount(owners)
    is_part = counts[owners] > 1
    parts = np.where(is_part, (is_part.cumsum() - 1) * _TILE, -1)
    sums = np.column_stack([tiles, parts[counts.cumsum() - counts], counts])[counts > 1]
    order = np.argsort(~is_part, kind="stable")  # the long ones first
    return np.column_stack([tiles[owners], queries, parts])[order], np.append(sums, np.zeros((1, 4), np.int64), 0)


@torch.library.custom_op("rlcore_fsdp::tree_attention", mutates_args=())
def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, tables: list[Tensor], scale: float, window: int
) -> tuple[Tensor, Tensor]:
    (nodes, tiles, *_), (out, normalizers) = tables, _outputs(queries, keys, values)
    options = _options(queries, values, window)[0]
    grid = queries.shape[1] // options["PACK"], len(tiles) // 2, _TILE // options["TILE"]
    kernels.attend[grid](queries, keys, values, out, normalizers, nodes, tiles, scale, **options)
    return out, normalizers


@_attend.register_fake
def _outputs(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lines = queries.shape[:2]
    return queries.new_empty(*lines, values.shape[2]), queries.new_empty(lines, dtype=torch.float32)


@torch.library.custom_op("rlcore_fsdp::tree_attention_gradients", mutates_args=())
def _gradients(
    queries: Tensor, keys: Tensor, values: Tensor, saved: list[Tensor], d_out: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    out, normalizers, nodes, tiles, jobs, sums = saved
    inputs, means = (queries, keys, values), torch.empty_like(normalizers)
    d_queries, *gradients = _like(*inputs)
    _, for_queries, for_keys = _options(queries, values, window)
    grid = queries.shape[1] // for_queries["PACK"], len(tiles) // 2, _TILE // for_queries["TILE"]
    kernels.query_gradients[grid](
        *inputs, out, normalizers, d_out, d_queries, means, nodes, tiles, scale, **for_queries
    )
    cut = len(sums) // 4 - 1
    rows = (len(jobs) // 5 - len(tiles) // 2 + cut) * _TILE
    parts = [means.new_empty(max(rows, 1), *each.shape[1:]) for each in gradients]
    grid = keys.shape[1], len(jobs) // 5, _TILE // for_keys["TILE"]
    kernels.key_gradients[grid](*inputs, normalizers, d_out, means, *gradients, *parts, nodes, jobs, scale, **for_keys)
    for gradient, part in zip(gradients, parts, strict=True) if cut else ():
        size = gradient.stride(0)
        kernels.add_parts[cut, _TILE, -(-size // 512)](gradient, part, sums, size, 512)
    return d_queries, gradients[0], gradients[1]


@_gradients.register_fake
def _like(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in (queries, keys, values))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *heads, tables, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*heads, *output, *tables)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    queries, keys, values, *saved = ctx.saved_tensors
    gradients = _gradients(queries, keys, values, saved, d_out.contiguous(), ctx.scale, ctx.window)
    return *gradients, [None] * 4, None, None


_attend.register_autograd(_backward, setup_context=_save)


def _options(queries: Tensor, values: Tensor, window: int) -> list[dict[str, int]]:
    """For attend, query_gradients and key_gradients."""
    (_, heads, key), (_, key_heads, value) = queries.shape, values.shape
    group = heads // key_heads
    shape = {"WINDOW": window, "HEADS": heads, "GROUP": group, "KEY": key, "KEY_WIDTH": width_of(key)}
    shape |= {"VALUE": value, "VALUE_WIDTH": width_of(value)}
    if max(key, value) <= 128 and queries.itemsize == 2:  # tuned on an H100, within any GPU's shared memory
        chosen, pack = [(64, 32, 8, 4), (32, 32, 4, 3), (64, 32, 4, 4)], 2 - group % 2
    else:
        chosen, pack = [(32, 16, 4, 1)] * 3, 1
    options = [shape | dict(zip(("TILE", "STEP", "num_warps", "num_stages"), each, strict=True)) for each in chosen]
    return [options[0] | {"PACK": pack}, options[1] | {"PACK": pack}, options[2]]
