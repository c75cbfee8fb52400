"""RMSNorm, RoPE and SwiGLU as differentiable operations. All tensors are contiguous, with a row for each token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore_fsdp.local_weights import masters_of, summed_gradient
from rlcore_fsdp.triton_launch import cdiv, next_power_of_2
from rlcore_fsdp.triton_layers import pointwise_kernels as kernels

_PROGRAMS = 528  # This many programs share the rows in a backward pass that sums a weight's gradient.


def normalise(states: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the states after an RMSNorm module, and the states themselves for the residual connection.

    Taking the residual from here lets one kernel add up the gradients of both.
    """
    return _Normalise.apply(states, norm.weight, norm.variance_epsilon)


def split_heads(
    joined: Tensor, norms: Sequence[Any], cos: Tensor, sin: Tensor, shape: tuple[int, int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Split the joined projections into queries, keys and values of [tokens, heads, size], with QK norm and RoPE.

    `norms` has the RMSNorm modules of the queries and the keys, or is empty. `shape` is heads, KV heads and size.
    """
    if not norms:
        return _SplitHeads.apply(joined, None, None, cos, sin, 0.0, shape)
    return _SplitHeads.apply(joined, norms[0].weight, norms[1].weight, cos, sin, norms[0].variance_epsilon, shape)


def swiglu(joined: Tensor) -> Tensor:
    """Gate the second half of each row with the SiLU of its first half."""
    return _Swiglu.apply(joined)


def swiglu_forward(joined: Tensor, scales: Tensor | None) -> Tensor:
    """Do as `swiglu` does without a gradient, and multiply each row by its scale."""
    size = joined.shape[1] // 2
    step = _step(size)
    out = joined.new_empty(joined.shape[0], size)
    kernels.swiglu[joined.shape[0], cdiv(size, step)](joined, scales, out, size, step, num_warps=_warps(step))
    return out


def swiglu_backward(joined: Tensor, scales: Tensor | None, d_out: Tensor, out: Tensor | None) -> tuple[Tensor, Any]:
    """Return the gradients of the inputs of `swiglu_forward`. Its output is written to `out`, if that is given."""
    size = joined.shape[1] // 2
    step = _step(size)
    d_joined = torch.empty_like(joined)
    d_scales = None if scales is None else torch.empty_like(scales)
    kernels.swiglu_backward[(joined.shape[0],)](
        joined, scales, d_out, d_joined, d_scales, out, size, step, num_warps=_warps(step)
    )
    return d_joined, d_scales


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        count, size = states.shape
        width = next_power_of_2(size)
        out = torch.empty_like(states)
        kernels.normalise[(count,)](states, weight, out, eps, size, width, num_warps=_warps(width))
        ctx.save_for_backward(states, weight)
        ctx.masters = masters_of([weight])
        ctx.eps = eps
        return out, states

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_residual: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        count, size = states.shape
        width = next_power_of_2(size)
        rows = max(2048 // width, 1)
        programs = min(cdiv(count, rows), _PROGRAMS)
        d_states = torch.empty_like(states)
        d_weights = states.new_empty(programs, size, dtype=torch.float32)
        kernels.normalise_backward[(programs,)](
            states, weight, d_out.contiguous(), d_residual.contiguous(), d_states, d_weights, count, ctx.eps,
            size, width, rows, num_warps=_warps(rows * width),
        )  # fmt: skip
        return d_states, _sum(d_weights, ctx.masters) if ctx.needs_input_grad[1] else None, None


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        joined: Tensor,
        query_weight: Tensor | None,
        key_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        eps: float,
        shape: tuple[int, int, int],
    ) -> tuple[Tensor, ...]:
        heads, key_heads, size = shape
        outputs = [joined.new_empty(joined.shape[0], count, size) for count in (heads, key_heads, key_heads)]
        ctx.constants = (eps, *shape, *map(next_power_of_2, (heads, key_heads, size // 2)))
        kernels.split_heads[joined.shape[0], 3](joined, query_weight, key_weight, cos, sin, *outputs, *ctx.constants)
        # Only a norm's gradient depends on its input.
        ctx.save_for_backward(None if query_weight is None else joined, query_weight, key_weight, cos, sin)
        ctx.masters = masters_of([query_weight, key_weight])
        ctx.shape = joined.shape
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_heads: Tensor) -> tuple[Tensor | None, ...]:
        joined, *others = ctx.saved_tensors
        count, _, size = d_heads[0].shape
        programs = min(count, _PROGRAMS)
        d_joined = d_heads[0].new_empty(ctx.shape)
        d_weights = d_joined.new_empty(programs, 2, size, dtype=torch.float32)
        kernels.split_heads_backward[programs, 3](
            d_joined if joined is None else joined, *others, *(each.contiguous() for each in d_heads), d_joined,
            d_weights, count, *ctx.constants,
        )  # fmt: skip
        d_norms = _sum(d_weights, ctx.masters) if any(ctx.needs_input_grad[1:3]) else None
        return d_joined, *((None, None) if d_norms is None else d_norms), None, None, None, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        return swiglu_forward(joined, None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        return swiglu_backward(ctx.saved_tensors[0], None, d_out.contiguous(), None)[0]


def _sum(partial_sums: Tensor, masters: Sequence[Tensor]) -> Tensor | None:
    """Add the partial sums to the fp32 master weights' gradient. Without master weights, return their total."""
    if (total := summed_gradient(masters)) is None:
        return partial_sums.sum(0)
    size = total.numel()
    kernels.add_sums[(cdiv(size, 16),)](partial_sums, total, partial_sums.shape[0], size, 16, 256)
    return None


def _step(size: int) -> int:
    return min(next_power_of_2(size), 1024)


def _warps(values: int) -> int:
    """Give each thread eight values, which is one 16-byte load in bf16."""
    return min(max(values // 256, 1), 16)
