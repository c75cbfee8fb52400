"""Runs a layer's routed experts on the Triton kernels. The backward pass needs only their first product's output."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlcore_fsdp.local_weights import masters_of, summed_gradient
from rlcore_fsdp.triton_launch import cdiv, next_power_of_2, stages_that_fit
from rlcore_fsdp.triton_layers import expert_kernels as kernels
from rlcore_fsdp.triton_layers.linear import Product
from rlcore_fsdp.triton_layers.pointwise import swiglu_backward, swiglu_forward


class _Pairs(NamedTuple):
    """The pairs of a token and an expert, sorted as expert_kernels describes."""

    order: Tensor
    ends: Tensor


def can_run(block: Any) -> bool:
    """Return whether the block's router and experts are plain weights, without adapters or quantisation."""
    parameters = dict(block.named_parameters())
    if set(parameters) != {"gate.weight", "experts.gate_up_proj", "experts.down_proj"}:
        return False
    return all(size % 16 == 0 for size in parameters["experts.down_proj"].shape[1:])


def mix(inputs: Tensor, block: Any, residual: Tensor) -> Tensor:
    """Return the residual plus the weighted outputs of each token's experts."""
    router = block.gate
    if "forward" in vars(router):  # Routing replay replaces the router's forward pass.
        _, weights, experts = router(inputs)
        weights = weights.contiguous()
        experts = experts.int().contiguous()
    else:
        logits = Product.apply(inputs, None, None, router.weight)
        weights, experts = _Choose.apply(logits, router.top_k, router.norm_topk_prob)
    return _Experts.apply(inputs, residual, weights, experts, block.experts.gate_up_proj, block.experts.down_proj)


class _Choose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top: int, normalises: bool) -> tuple[Tensor, Tensor]:
        tokens, count = logits.shape
        weights = logits.new_empty(tokens, top)
        experts = logits.new_empty(tokens, top, dtype=torch.int32)
        ctx.constants = count, next_power_of_2(count), top, next_power_of_2(top), normalises
        kernels.choose[(tokens,)](logits, experts, weights, *ctx.constants, num_warps=1)
        ctx.save_for_backward(logits, experts)
        ctx.set_materialize_grads(False)
        return weights, experts

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, _: None) -> tuple[Tensor | None, ...]:
        logits, experts = ctx.saved_tensors
        d_logits = torch.empty_like(logits)
        kernels.choose_backward[(logits.shape[0],)](logits, experts, d_weights, d_logits, *ctx.constants, num_warps=1)
        return d_logits, None, None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, residual: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        pairs = _Pairs(experts.new_empty(experts.numel()), experts.new_empty(down.shape[0]))
        kernels.sort_pairs[(down.shape[0],)](experts, *pairs, experts.numel(), 2048, num_warps=8)
        joined = _multiply(inputs, gate_up, pairs)
        # Weighting the second product's input, and not its output, means that the output need not be kept.
        rows = _multiply(swiglu_forward(joined, weights), down, pairs)
        ctx.save_for_backward(inputs, joined, weights, gate_up, down, *pairs)
        ctx.masters = masters_of([gate_up]), masters_of([down])
        return _add_pairs(rows, inputs.shape[0], residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, joined, weights, gate_up, down, order, ends = ctx.saved_tensors
        pairs = _Pairs(order, ends)
        d_out = d_out.contiguous()
        d_gated = _multiply(d_out, down, pairs, backward=True)
        gated = torch.empty_like(d_gated) if ctx.needs_input_grad[5] else None
        d_joined, d_weights = swiglu_backward(joined, weights, d_gated, gated)
        d_down = None if gated is None else _matrix_gradient(d_out, gated, pairs, ctx.masters[1])
        del d_gated, gated
        d_gate_up = _matrix_gradient(d_joined, inputs, pairs, ctx.masters[0]) if ctx.needs_input_grad[4] else None
        d_inputs = _add_pairs(_multiply(d_joined, gate_up, pairs, backward=True), inputs.shape[0], None)
        return d_inputs, d_out, d_weights, None, d_gate_up, d_down


def _multiply(rows: Tensor, matrices: Tensor, pairs: _Pairs, backward: bool = False) -> Tensor:
    """Multiply each pair's row, or its token's, by its expert's matrix."""
    count = matrices.shape[0]
    inputs = rows.shape[1]
    outputs = matrices.shape[2 if backward else 1]
    total = pairs.order.shape[0]
    out = rows.new_empty(total, outputs)
    options = _tiles(_tuned(total / count), 128, outputs, inputs, rows.itemsize)
    grid = outputs // options["COLUMNS"], total // options["ROWS"] + min(count, total)
    shape = total // rows.shape[0], count, next_power_of_2(count), inputs, outputs
    kernels.multiply[grid](rows, matrices, out, *pairs, *shape, backward, **options)
    return out


def _matrix_gradient(d_out: Tensor, inputs: Tensor, pairs: _Pairs, masters: list[Tensor]) -> Tensor | None:
    """Add the experts' gradient straight to that of their fp32 master weight if there is one, and else return it."""
    shape = pairs.ends.shape[0], d_out.shape[1], inputs.shape[1]
    summed = summed_gradient(masters)
    total = inputs.new_empty(shape) if summed is None else summed
    options = _tiles(_FOR_GRADIENTS, shape[1], shape[2], 64, inputs.itemsize)
    grid = shape[2] // options["COLUMNS"], shape[1] // options["ROWS"], shape[0]
    sharing = pairs.order.shape[0] // d_out.shape[0], pairs.order.shape[0] // inputs.shape[0]
    kernels.outer_products[grid](d_out, inputs, total, *pairs, *sharing, *shape[1:], summed is not None, **options)
    return total if summed is None else None


def _add_pairs(rows: Tensor, tokens: int, residual: Tensor | None) -> Tensor:
    size = rows.shape[1]
    out = rows.new_empty(tokens, size)
    step = min(next_power_of_2(size), 1024)
    kernels.add_pairs[tokens, cdiv(size, step)](rows, residual, out, rows.shape[0] // tokens, size, step)
    return out


# A tuned setting is a tile's rows, columns and step, the number of warps and the pipeline's stages, for Hopper.
_FOR_GRADIENTS = (128, 128, 64, 4, 5)


def _tuned(rows_per_expert: float) -> tuple[int, ...]:
    if rows_per_expert <= 16:
        return 32, 128, 128, 4, 3
    return (64, 128, 64, 4, 4) if rows_per_expert <= 64 else (128, 256, 64, 8, 4)


@functools.cache
def _tiles(tuned: tuple[int, ...], rows: int, columns: int, steps: int, itemsize: int) -> dict[str, int]:
    """Shrink a tuned tile until it divides these sizes. In fp32, which gets no tensor cores, tiles stay small."""
    largest = 256 if itemsize == 2 else 32
    sides = [math.gcd(side, size, largest) for side, size in zip(tuned, (rows, columns, steps), strict=False)]
    stages = stages_that_fit(tuned[4], (sides[0] + sides[1]) * sides[2] * itemsize)
    return dict(zip(("ROWS", "COLUMNS", "STEP", "num_warps", "num_stages"), (*sides, tuned[3], stages), strict=True))
