"""Runs the linear layers that share an input as one matrix product, with their biases and LoRA adapters."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from rlcore.logprobs import add_product
from rlcore.weights import ADAPTER
from rlcore_fsdp.joined import joined, place_together
from rlcore_fsdp.local_weights import masters_of, summed_gradient
from rlcore_fsdp.lora import unwrapped
from rlcore_fsdp.triton_launch import stages_that_fit
from rlcore_fsdp.triton_layers import linear_kernels as kernels
from rlcore_fsdp.triton_layers.pointwise import normalise, swiglu

# Up to these sizes, a product waits for latency more than for memory, and `project_few` is faster than cuBLAS.
_FEW_ROWS = 64
_SMALL_WEIGHT = 2**24


def can_join(linears: Sequence[Any]) -> bool:
    """Return whether these are plain linear layers, which have alike biases and adapters or none."""
    bases = [unwrapped(each) for each in linears]
    if any(type(base) is not nn.Linear or base.in_features % 16 or base.out_features % 16 for base in bases):
        return False
    adapters = {(each.r[ADAPTER], each.scaling[ADAPTER]) if hasattr(each, "lora_A") else (0, 0) for each in linears}
    is_aligned = all(rank % 8 == 0 for rank, _ in adapters)  # Otherwise the joined product would be slow.
    return is_aligned and len(adapters) == len({base.bias is None for base in bases}) == 1


def place_side_by_side(linears: Sequence[Any]) -> None:
    """Move the layers' weights next to each other, so that `project` need not copy them."""
    weights, downs, ups, biases = _parameters(linears)
    for parameters in (weights + downs, ups, biases):
        place_together(parameters)


def project(inputs: Tensor, linears: Sequence[Any], residual: Tensor | None = None, gated: bool = False) -> Tensor:
    """Return the layers' outputs side by side, plus any residual. With `gated`, return the SwiGLU of two layers.

    Without a gradient, the residual may be overwritten.
    """
    weights, downs, ups, biases = _parameters(linears)
    has_gradient = torch.is_grad_enabled()
    bias = None
    if biases:
        bias = torch.cat(biases) if has_gradient else joined(biases)
    if _are_few(inputs, weights, ups):
        return _project_few(inputs, joined(weights), bias, residual, gated)
    if ups:
        scale = linears[0].scaling[ADAPTER]
        out = _AdaptedProduct.apply(inputs, residual, scale, *weights, *downs, *ups)
        out = out if bias is None else out + bias
    elif has_gradient:
        out = _Product.apply(inputs, residual, bias, *weights)
    else:
        out = _product(inputs, joined(weights), bias, residual, out=residual)
    return swiglu(out) if gated else out


def project_normed(states: Tensor, norm: Any, linears: Sequence[Any], gated: bool = False) -> tuple[Tensor, Tensor]:
    """Apply an RMSNorm module and then `project`. Also return the states for the residual connection."""
    weights, _, ups, biases = _parameters(linears)
    if _are_few(states, weights, ups) and _fuses_norm(len(states), sum(map(len, weights))):
        return _project_few(states, joined(weights), joined(biases) if biases else None, None, gated, norm), states
    normed, residual = normalise(states, norm)
    return project(normed, linears, gated=gated), residual


def _fuses_norm(count: int, outputs: int) -> bool:
    return count <= 32


def _are_few(inputs: Tensor, weights: list[Tensor], adapters: list[Tensor]) -> bool:
    if len(inputs) > _FEW_ROWS or torch.is_grad_enabled() or adapters:
        return False
    return sum(weight.numel() for weight in weights) <= _SMALL_WEIGHT


def _parameters(linears: Sequence[Any]) -> tuple[list[Tensor], ...]:
    """Return the weights, the LoRA A matrices, the LoRA B matrices and the biases."""
    bases = [unwrapped(each) for each in linears]
    adapted = [] if bases[0] is linears[0] else linears
    return (
        [base.weight for base in bases],
        [each.lora_A[ADAPTER].weight for each in adapted],
        [each.lora_B[ADAPTER].weight for each in adapted],
        [base.bias for base in bases if base.bias is not None],
    )


def _product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor | None = None
) -> Tensor:
    if residual is None:
        return nn.functional.linear(inputs, weight, bias)
    out = torch.addmm(residual, inputs, weight.T, out=out)
    return out if bias is None else out.add_(bias)


def _project_few(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gated: bool, norm: Any = None
) -> Tensor:
    count, size = inputs.shape
    out = inputs.new_empty(count, len(weight) // 2 if gated else len(weight))
    options = _few_options(count, *weight.shape, weight.itemsize)
    grid = cdiv(len(weight), options["COLUMNS"]), cdiv(count, options["ROWS"])
    norming = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
    kernels.project_few[grid](
        inputs, weight, bias, residual, out, count, *norming, size, out.shape[1], gated, **options
    )
    return out


def _few_options(count: int, outputs: int, inputs: int, itemsize: int) -> dict[str, int]:
    """Choose tiles of which there are about as many as an H100 has multiprocessors."""
    rows = 16 if count <= 16 or outputs <= 2048 else 32
    columns = min(max(next_power_of_2(outputs // 132), 16), 64)
    step = math.gcd(inputs, 512 // itemsize)
    stages = stages_that_fit(4, (rows + columns) * step * itemsize)
    return {"ROWS": rows, "COLUMNS": columns, "STEP": step, "num_warps": 4, "num_stages": stages}


def _weight_gradients(
    d_out: Tensor, inputs: Tensor, masters: Sequence[Tensor], sizes: list[int]
) -> Sequence[Tensor | None]:
    """Add the gradients straight to those of the fp32 master weights if there are any, and else return them."""
    if (total := summed_gradient(masters)) is None:
        return (d_out.T @ inputs).split(sizes)
    add_product(total, d_out.T, inputs)
    return [None] * len(sizes)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, residual: Tensor | None, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, *weights)  # A joined copy would keep sharded weights in memory.
        ctx.masters = masters_of(weights)
        return _product(inputs, joined(weights), bias, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *weights = ctx.saved_tensors
        for_inputs, for_residual, for_bias, *for_weights = ctx.needs_input_grad
        d_weights: Sequence[Tensor | None] = [None] * len(weights)
        if any(for_weights):
            d_weights = _weight_gradients(d_out, inputs, ctx.masters, [len(weight) for weight in weights])
        d_inputs = d_out @ joined(weights) if for_inputs else None
        return d_inputs, d_out if for_residual else None, d_out.sum(0) if for_bias else None, *d_weights


class _AdaptedProduct(torch.autograd.Function):
    """Takes the frozen weights, then their LoRA A matrices, and then their B matrices."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, residual: Tensor | None, scale: float, *matrices: Tensor) -> Tensor:
        parts = len(matrices) // 3
        ups = joined(matrices[2 * parts :])
        outputs, rank = ups.shape
        sizes = [len(weight) for weight in matrices[:parts]]
        second, third, *_ = *itertools.accumulate(sizes), outputs
        products = inputs @ joined(matrices[: 2 * parts]).T
        out = inputs.new_empty(len(inputs), outputs)
        rows = 32
        columns = math.gcd(*sizes, 128)
        kernels.add_adapters[outputs // columns, cdiv(len(inputs), rows)](
            products, ups, residual, out, len(inputs), float(scale), outputs, products.shape[1], second, third, rank,
            rows, columns, 16 if rank <= 16 else 32,
        )  # fmt: skip
        ctx.save_for_backward(inputs, products[:, outputs:].clone() if _has_graph(ctx) else None, *matrices)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, *matrices = ctx.saved_tensors
        parts = len(matrices) // 3
        weights, downs, ups = (matrices[start : start + parts] for start in (0, parts, 2 * parts))
        d_parts = d_out.split([len(weight) for weight in weights], 1)
        d_narrow = torch.cat([d_part @ up for d_part, up in zip(d_parts, ups, strict=True)], 1).mul_(ctx.scale)
        narrow_parts = (ctx.scale * narrow).chunk(parts, 1)
        d_ups = [d_part.T @ own for d_part, own in zip(d_parts, narrow_parts, strict=True)]
        d_downs = (d_narrow.T @ inputs).chunk(parts)
        for_inputs, for_residual, *_ = ctx.needs_input_grad
        d_inputs = (d_narrow @ joined(downs)).addmm_(d_out, joined(weights)) if for_inputs else None
        return d_inputs, d_out if for_residual else None, None, *[None] * parts, *d_downs, *d_ups


def _has_graph(ctx: Any) -> bool:
    """Return whether a backward pass can follow. `needs_input_grad` alone ignores torch.no_grad."""
    return bool(ctx.next_functions)
