"""Computes attention over a prefix tree on the Triton kernels, as a custom op that a compiled layer can call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp import tree_kernels as kernels
from rlcore_fsdp.attention import Softmax, Window
from rlcore_fsdp.layers import ROW_MULTIPLE
from rlcore_fsdp.needs import AttentionShape
from rlcore_fsdp.packing import Ints, Tree
from rlcore_fsdp.triton_rows import width_of

_TILE = 64  # tokens
# A whole group attends to a prompt's keys, which is too much for one program, so that work is split into jobs.
_JOBS = 128
_SHORTEST_JOB = 512


class TritonAttention:
    """Attends with the Triton kernels. It holds only tensors, so one compiled layer serves trees of every size."""

    compiles = True

    @staticmethod
    def padded_size(tokens: int, ranks: int) -> int:
        """Round the row's length up to a multiple of ROW_MULTIPLE and of the number of ranks."""
        unit = math.lcm(ROW_MULTIPLE, ranks)
        return -(-tokens // unit) * unit

    def __init__(self, tree: Tree, device: torch.device, window: Window) -> None:
        starts, stops = tree.segments()
        parents = tree.parents()[starts]
        earliest = window.earliest(tree.positions)
        latest = tree.latest(window.whole_images)
        # A token's position and end, its segment's first token, that one's parent or -1, and the range that it sees.
        segments = np.repeat([starts, parents], stops - starts, 1)
        nodes = np.column_stack([tree.positions, tree.ends, *segments, earliest, latest])
        tiles = _cut(starts, stops, _TILE)[1]
        self.is_limited = window != Window()
        self.tables: list[Tensor] = []
        for table in (nodes, tiles, *_jobs(tree, tiles, earliest, latest)):
            # A flat table never has size 0 or 1, on which the compiler specialises.
            self.tables.append(to_device(table.astype(np.int32).ravel(), device))
            torch._dynamo.maybe_mark_dynamic(self.tables[-1], 0)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Move the tokens to the first dimension, and attend."""
        q, k, v = (heads.squeeze(0).transpose(0, 1).contiguous() for heads in (queries, keys, values))
        return self.by_token(q, k, v, softmax)[None]

    def by_token(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Attend for contiguous heads of [tokens, heads, size]."""
        attend = _attend_op if torch.compiler.is_compiling() else _Attend.apply
        return attend(queries, keys, values, softmax.sinks, self.tables, softmax.scale, softmax.cap, self.is_limited)[0]


def rehearse(shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> None:
    """Launch the kernels that training at this shape needs. This is for triton_launch.rehearsing."""
    tokens = 2 * _SHORTEST_JOB
    sizes = (shape.heads, shape.key_size), (shape.key_heads, shape.key_size), (shape.key_heads, shape.value_size)
    q, k, v = (torch.empty(tokens, *size, device=device, dtype=dtype, requires_grad=True) for size in sizes)
    with torch.enable_grad():
        out = TritonAttention(Tree.of_lengths([tokens]), device, shape.window).by_token(q, k, v, Softmax(1.0))
    out.backward(torch.empty_like(out))


def _cut(starts: Ints, stops: Ints, size: int) -> tuple[Ints, Ints]:
    """Cut ranges into pieces of at most `size`, and return each piece's range, and its start and stop."""
    counts = -(-(stops - starts) // size)
    owners = np.repeat(np.arange(len(starts)), counts)
    begins = starts[owners] + size * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
    return owners, np.column_stack([begins, np.minimum(begins + size, stops[owners])])


def _jobs(tree: Tree, tiles: Ints, earliest: Ints, latest: Ints) -> tuple[Ints, Ints]:
    """Return the jobs of key_gradients, and the sums of add_parts."""
    starts = np.searchsorted(latest, tiles[:, 0])  # of the queries that see each tile
    ends = tree.ends[tiles[:, 0]]
    if earliest.any():
        for index, (start, stop) in enumerate(tiles):
            is_near = earliest[start : ends[index]] <= tree.positions[stop - 1]
            ends[index] = start + np.flatnonzero(is_near)[-1] + 1
    owners, queries = _cut(starts, ends, max((ends - starts).sum() // _JOBS // _TILE * _TILE, _SHORTEST_JOB))
    counts = np.bincount(owners)
    is_part = counts[owners] > 1
    parts = np.where(is_part, (is_part.cumsum() - 1) * _TILE, -1)
    sums = np.column_stack([tiles, parts[counts.cumsum() - counts], counts])[counts > 1]
    order = np.argsort(~is_part, kind="stable")  # the long ones first
    return np.column_stack([tiles[owners], queries, parts])[order], np.append(sums, np.zeros((1, 4), np.int64), 0)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    tables: list[Tensor],
    scale: float,
    cap: float,
    is_limited: bool,
) -> tuple[Tensor, Tensor]:
    nodes, tiles, *_ = tables
    out, normalizers = _outputs(queries, keys, values)
    options = _options(queries, values, cap, is_limited)[0]
    grid = queries.shape[1] // options["PACK"], len(tiles) // 2, _TILE // options["TILE"]
    kernels.attend[grid](queries, keys, values, sinks, out, normalizers, nodes, tiles, scale, **options)
    return out, normalizers


def _outputs(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lines = queries.shape[:2]
    return queries.new_empty(*lines, values.shape[2]), queries.new_empty(lines, dtype=torch.float32)


def _gradients(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    saved: list[Tensor],
    d_out: Tensor,
    scale: float,
    cap: float,
    is_limited: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, keys and values, and the `means` of tree_kernels.query_gradients."""
    out, normalizers, nodes, tiles, jobs, sums = saved
    inputs = queries, keys, values
    d_queries, *gradients, means = _like(*inputs)
    _, for_queries, for_keys = _options(queries, values, cap, is_limited)
    grid = queries.shape[1] // for_queries["PACK"], len(tiles) // 2, _TILE // for_queries["TILE"]
    kernels.query_gradients[grid](
        *inputs, out, normalizers, d_out, d_queries, means, nodes, tiles, scale, **for_queries
    )
    cut = len(sums) // 4 - 1
    rows = (len(jobs) // 5 - len(tiles) // 2 + cut) * _TILE
    parts = [means.new_empty(max(rows, 1), *each.shape[1:]) for each in gradients]
    grid = keys.shape[1], len(jobs) // 5, _TILE // for_keys["TILE"]
    kernels.key_gradients[grid](*inputs, normalizers, d_out, means, *gradients, *parts, nodes, jobs, scale, **for_keys)
    if cut:
        for gradient, part in zip(gradients, parts, strict=True):
            size = gradient.stride(0)
            kernels.add_parts[cut, _TILE, -(-size // 512)](gradient, part, sums, size, 512)
    return d_queries, gradients[0], gradients[1], means


def _like(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, ...]:
    means = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    return *(each.new_empty(each.shape) for each in (queries, keys, values)), means


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _backward(compute: Callable[..., Any], ctx: Any, d_out: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    queries, keys, values, sinks, *saved = ctx.saved_tensors
    *gradients, means = compute(queries, keys, values, saved, d_out.contiguous(), *ctx.settings)
    d_sinks = None
    if sinks is not None:
        weights = (sinks.float() - saved[1] * math.log(2)).exp()  # the normalizers are in base 2
        d_sinks = -(weights * means).sum(0).to(sinks.dtype)
    return *gradients, d_sinks, [None] * 4, None, None, None


_attend_op = torch.library.custom_op("rlcore_fsdp::tree_attention", _attend, mutates_args=())
_gradients_op = torch.library.custom_op("rlcore_fsdp::tree_attention_gradients", _gradients, mutates_args=())
_attend_op.register_fake(_outputs)
_gradients_op.register_fake(_like)
_attend_op.register_autograd(functools.partial(_backward, _gradients_op), setup_context=_save)


class _Attend(torch.autograd.Function):
    """Does what the custom ops do, outside torch.compile. It takes the host a fraction of their time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _attend(*inputs)
        _save(ctx, inputs, output)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Any, ...]:
        return *_backward(_gradients, ctx, d_out, None)[:4], None, None, None, None


def _options(queries: Tensor, values: Tensor, cap: float, is_limited: bool) -> list[dict[str, Any]]:
    """Return the launch options of attend, query_gradients and key_gradients."""
    (_, heads, key), (_, key_heads, value) = queries.shape, values.shape
    group = heads // key_heads
    shape = {"LIMITED": is_limited, "CAP": cap, "HEADS": heads, "GROUP": group}
    shape |= {"KEY": key, "KEY_WIDTH": width_of(key), "VALUE": value, "VALUE_WIDTH": width_of(value)}
    row_bytes = width_of(max(key, value)) * queries.itemsize
    pack = 1
    # Each fits into any GPU's shared memory, except for heads of 512 in fp32.
    if queries.itemsize == 2 and row_bytes <= 256:  # tuned on an H100
        chosen = [(64, 32, 8, 4), (32, 32, 4, 3), (64, 32, 4, 4)]
        pack = 2 - group % 2
    elif queries.itemsize == 2 and row_bytes == 512:
        chosen = [(64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)]
    elif row_bytes >= 1024:
        chosen = [(32, 16, 8, 2), (16, 16, 4, 2), (16, 16, 8, 2)] if queries.itemsize == 2 else [(16, 16, 8, 1)] * 3
    else:
        chosen = [(32, 16, 4, 1)] * 3
    options = [shape | dict(zip(("TILE", "STEP", "num_warps", "num_stages"), each, strict=True)) for each in chosen]
    return [options[0] | {"PACK": pack}, options[1] | {"PACK": pack}, options[2]]
