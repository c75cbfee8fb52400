"""Implements rlcore.fused_ops on torch_npu's kernels. Only the grouped product needs a backward pass of its own."""

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# These are the limits of one call to the attention kernel.
_MAX_SEGMENTS = 1024
_MAX_KEYS = 10**6
_CAUSAL_FROM_LAST_KEY = 3  # torch_npu calls this sparse_mode rightDownCausal.
_BY_ROWS, _BY_INNER = 0, 2  # These values of group_type choose the dimension of a product that is divided into groups.


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Run `npu_rms_norm`, which needs at least two dimensions."""
    return torch.ops.npu.npu_rms_norm(torch.atleast_2d(states), weight, eps)[0].view(states.shape)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Run `npu_swiglu`, which takes the gate and the up projection as one tensor."""
    return torch.ops.npu.npu_swiglu(torch.cat([gate, up], -1), -1)


def rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Run `npu_rotary_mul`, in the mode that rotates a head's two halves."""
    return torch.ops.npu.npu_rotary_mul(states, cos, sin, "half")


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, query_counts: Sequence[int], key_counts: Sequence[int]
) -> Tensor:
    """Run `npu_fusion_attention` in its packed TND layout, in as many calls as its limits require."""
    size = max(keys.shape[2], values.shape[2])  # The kernel takes one head size, and zeros change no product.
    q, k, v = (t if t.shape[2] == size else F.pad(t, (0, size - t.shape[2])) for t in (queries, keys, values))
    calls = list(_calls(key_counts))
    rows, columns = ([sum(counts[call]) for call in calls] for counts in (query_counts, key_counts))
    outputs = [
        torch.ops.npu.npu_fusion_attention(
            *(head.contiguous() for head in heads),
            queries.shape[1],
            "TND",
            atten_mask=_causal_mask(queries.device),
            scale=scale,
            actual_seq_qlen=list(accumulate(query_counts[call])),
            actual_seq_kvlen=list(accumulate(key_counts[call])),
            sparse_mode=_CAUSAL_FROM_LAST_KEY,
        )[0]
        for call, *heads in zip(calls, q.split(rows), k.split(columns), v.split(columns), strict=True)
    ]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[..., : values.shape[2]]


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Run `npu_grouped_matmul`, with a backward pass built from the same kernel."""
    return _GroupedProduct.apply(rows.contiguous(), matrices, ends.long())


def _calls(key_counts: Sequence[int]) -> Iterator[slice]:
    first = total = 0
    for index, count in enumerate(key_counts):
        if index - first == _MAX_SEGMENTS or (total and total + count > _MAX_KEYS):
            yield slice(first, index)
            first = index
            total = 0
        total += count
    yield slice(first, None)


@functools.cache
@torch.inference_mode(False)  # A later backward pass saves the mask.
def _causal_mask(device: torch.device) -> Tensor:
    """Return a mask in which True hides a key. The kernel needs this one size for every sequence length."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrices, ends)
        return _product(rows, matrices, ends, _BY_ROWS)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, matrices, ends = ctx.saved_tensors
        gradient = gradient.contiguous()
        of_rows = _product(gradient, matrices.mT, ends, _BY_ROWS) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_rows, None, None
        is_empty = ends == F.pad(ends[:-1], (1, 0))  # The kernel may not write zeros for an empty group.
        return of_rows, _product(rows.T, gradient, ends, _BY_INNER).masked_fill_(is_empty[:, None, None], 0), None


def _product(left: Tensor, right: Tensor, ends: Tensor, kind: int) -> Tensor:
    grouping = {"group_list": ends, "group_list_type": 0, "group_type": kind}
    return torch.ops.npu.npu_grouped_matmul([left], [right], split_item=3, **grouping)[0]  # This returns one tensor.
