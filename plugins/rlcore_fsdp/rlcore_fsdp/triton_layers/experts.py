"""Runs a layer's routed experts on the Triton kernels. The backward pass needs only their first product's output."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from rlcore_fsdp.local_weights import masters_of, summed_gradient
from rlcore_fsdp.triton_launch import stages_that_fit
from rlcore_fsdp.triton_layers import expert_kernels as kernels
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
    if torch.is_grad_enabled() or "forward" in vars(router):  # Routing replay replaces the router's forward pass.
        _, weights, experts = router(inputs)
    else:
        weights, experts = _choose(nn.functional.linear(inputs, router.weight), router.top_k, router.norm_topk_prob)
    matrices = block.experts.gate_up_proj, block.experts.down_proj
    return _Experts.apply(inputs, residual, weights.contiguous(), experts.int().contiguous(), *matrices)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, residual: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        pairs = _Pairs(experts.new_empty(experts.numel()), experts.new_empty(len(down)))
        kernels.sort_pairs[(len(down),)](experts, *pairs, experts.numel(), 2048, num_warps=8)
        joined = _multiply(inputs, gate_up, pairs)
        # Weighting the second product's input, and not its output, means that the output need not be kept.
        rows = _multiply(swiglu_forward(joined, weights), down, pairs)
        ctx.save_for_backward(inputs, joined, weights, gate_up, down, *pairs)
        ctx.masters = masters_of([gate_up]), masters_of([down])
        return _add_pairs(rows, len(inputs), residual)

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
        d_inputs = _add_pairs(_multiply(d_joined, gate_up, pairs, backward=True), len(inputs), None)
        return d_inputs, d_out, d_weights, None, d_gate_up, d_down


def _choose(logits: Tensor, top: int, normalises: bool) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights = logits.new_empty(tokens, top)
    experts = logits.new_empty(tokens, top, dtype=torch.int32)
    shape = count, next_power_of_2(count), top, next_power_of_2(top)
    kernels.choose[(tokens,)](logits, experts, weights, *shape, normalises, num_warps=1)
    return weights, experts


def _multiply(rows: Tensor, matrices: Tensor, pairs: _Pairs, backward: bool = False) -> Tensor:
    """Multiply each pair's row, or its token's, by its expert's matrix."""
    count = len(matrices)
    inputs = rows.shape[1]
    outputs = matrices.shape[2 if backward else 1]
    total = len(pairs.order)
    out = rows.new_empty(total, outputs)
    options = _tiles(_tuned(total / count), 128, outputs, inputs, rows.itemsize)
    grid = outputs // options["COLUMNS"], total // options["ROWS"] + min(count, total)
    shape = total // len(rows), count, next_power_of_2(count), inputs, outputs
    kernels.multiply[grid](rows, matrices, out, *pairs, *shape, backward, **options)
    return out


def _matrix_gradient(d_out: Tensor, inputs: Tensor, pairs: _Pairs, masters: list[Tensor]) -> Tensor | None:
    """Add the experts' gradient straight to that of their fp32 master weight if there is one, and else return it."""
    shape = len(pairs.ends), d_out.shape[1], inputs.shape[1]
    summed = summed_gradient(masters)
    total = inputs.new_empty(shape) if summed is None else summed
    options = _tiles(_FOR_GRADIENTS, shape[1], shape[2], 64, inputs.itemsize)
    grid = shape[2] // options["COLUMNS"], shape[1] // options["ROWS"], shape[0]
    sharing = len(pairs.order) // len(d_out), len(pairs.order) // len(inputs)
    kernels.outer_products[grid](d_out, inputs, total, *pairs, *sharing, *shape[1:], summed is not None, **options)
    return total if summed is None else None


def _add_pairs(rows: Tensor, tokens: int, residual: Tensor | None) -> Tensor:
    size = rows.shape[1]
    out = rows.new_empty(tokens, size)
    step = min(next_power_of_2(size), 1024)
    kernels.add_pairs[tokens, cdiv(size, step)](rows, residual, out, len(rows) // tokens, size, step)
    return out


# Each is a tile's rows, columns and step, the number of warps and the depth of the pipeline, as tuned on an H100.
_FOR_GRADIENTS = (128, 128, 32, 4, 5)


def _tuned(rows_per_expert: float) -> tuple[int, ...]:
    return (64, 128, 64, 4, 4) if rows_per_expert <= 64 else (128, 128, 64, 4, 3)


def _tiles(tuned: tuple[int, ...], rows: int, columns: int, steps: int, itemsize: int) -> dict[str, int]:
    """Shrink a tuned tile until it divides these sizes. In fp32, which gets no tensor cores, tiles stay small."""
    largest = 256 if itemsize == 2 else 32
    sides = [math.gcd(side, size, largest) for side, size in zip(tuned, (rows, columns, steps), strict=False)]
    stages = stages_that_fit(tuned[4], (sides[0] + sides[1]) * sides[2] * itemsize)
    return dict(zip(("ROWS", "COLUMNS", "STEP", "num_warps", "num_stages"), (*sides, tuned[3], stages), strict=True))
