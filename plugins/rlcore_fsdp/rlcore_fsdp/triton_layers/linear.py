"""Runs the linear layers that share an input as one matrix product, with their biases and LoRA adapters."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.logprobs import add_product
from rlcore.weights import ADAPTER
from rlcore_fsdp.joined import joined, place_together
from rlcore_fsdp.local_weights import masters_of, summed_gradient
from rlcore_fsdp.lora import unwrapped
from rlcore_fsdp.triton_launch import cdiv, next_power_of_2, stages_that_fit
from rlcore_fsdp.triton_layers import linear_kernels as kernels
from rlcore_fsdp.triton_layers.pointwise import swiglu

# Up to these sizes, a product waits for latency more than for memory, and `project_few` is faster than cuBLAS.
_FEW_ROWS = 128
_SMALL_WEIGHT = 2**23


def can_join(linears: Sequence[Any]) -> bool:
    """Return whether these are plain linear layers, of which all or none have a bias and the same kind of adapter."""
    bases = [unwrapped(each) for each in linears]
    if any(type(base) is not nn.Linear or base.in_features % 16 or base.out_features % 16 for base in bases):
        return False
    adapters = {(each.r[ADAPTER], each.scaling[ADAPTER]) if hasattr(each, "lora_A") else (0, 0) for each in linears}
    is_aligned = all(rank % 8 == 0 for rank, _ in adapters)  # Otherwise the joined product would be slow.
    return is_aligned and len(adapters) == len({base.bias is None for base in bases}) == 1


class Projection:
    """Runs linear layers as one fused product. It reads their weights on each call, since FSDP swaps those."""

    def __init__(self, *linears: Any) -> None:
        self._bases = [unwrapped(each) for each in linears]
        self._adapted = [each for each in linears if hasattr(each, "lora_A")]
        self._downs = [each.lora_A[ADAPTER] for each in self._adapted]
        self._ups = [each.lora_B[ADAPTER] for each in self._adapted]
        self._biased = [base for base in self._bases if base.bias is not None]
        self._is_small = not self._adapted and sum(base.weight.numel() for base in self._bases) <= _SMALL_WEIGHT

    def place_side_by_side(self) -> None:
        """Move the layers' weights next to each other, so that a call need not copy them."""
        place_together([each.weight for each in self._bases + self._downs])
        place_together([each.weight for each in self._ups])
        place_together([each.bias for each in self._biased])

    def __call__(self, inputs: Tensor, residual: Tensor | None = None, gated: bool = False) -> Tensor:
        """Return the layers' outputs side by side, plus any residual. With `gated`, return the SwiGLU of two layers.

        Without a gradient, the residual may be overwritten.
        """
        weights = [base.weight for base in self._bases]
        has_gradient = torch.is_grad_enabled()
        bias = None
        if biases := [base.bias for base in self._biased]:
            bias = torch.cat(biases) if has_gradient else joined(biases)
        if self._is_small and not has_gradient and inputs.shape[0] <= _FEW_ROWS:
            return _project_few(inputs, joined(weights), bias, residual, gated)
        if self._adapted:
            factors = [each.weight for each in self._downs + self._ups]
            scale = self._adapted[0].scaling[ADAPTER]
            out = _AdaptedProduct.apply(inputs, residual, scale, has_gradient, *weights, *factors)
            out = out if bias is None else out + bias
        elif has_gradient:
            out = Product.apply(inputs, residual, bias, *weights)
        else:
            out = _product(inputs, joined(weights), bias, residual, out=residual)
        return swiglu(out) if gated else out


class Product(torch.autograd.Function):
    """Takes the inputs, a residual or None, a bias or None, and the weights to join."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, residual: Tensor | None, bias: Tensor | None, *weights: Tensor) -> Tensor:
        """Return the products side by side."""
        ctx.save_for_backward(inputs, *weights)  # A joined copy would keep sharded weights in memory.
        ctx.masters = masters_of(weights)
        return _product(inputs, joined(weights), bias, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients, but for those that go straight to master weights."""
        inputs, *weights = ctx.saved_tensors
        for_inputs, for_residual, for_bias, *for_weights = ctx.needs_input_grad
        d_weights: Sequence[Tensor | None] = [None] * len(weights)
        if any(for_weights):
            d_weights = _weight_gradients(d_out, inputs, ctx.masters, weights)
        d_inputs = d_out @ joined(weights) if for_inputs else None
        return d_inputs, d_out if for_residual else None, d_out.sum(0) if for_bias else None, *d_weights


class _AdaptedProduct(torch.autograd.Function):
    """Takes the frozen weights, then their LoRA A matrices, and then their B matrices."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, residual: Tensor | None, scale: float, has_gradient: bool, *matrices: Tensor
    ) -> Tensor:
        count = inputs.shape[0]
        parts = len(matrices) // 3
        ups = joined(matrices[2 * parts :])
        outputs, rank = ups.shape
        sizes = [weight.shape[0] for weight in matrices[:parts]]
        second, third, *_ = *itertools.accumulate(sizes), outputs
        products = nn.functional.linear(inputs, joined(matrices[: 2 * parts]))
        out = inputs.new_empty(count, outputs)
        rows = 32
        columns = math.gcd(*sizes, 128)
        kernels.add_adapters[outputs // columns, cdiv(count, rows)](
            products, ups, residual, out, count, float(scale), outputs, products.shape[1], second, third, rank,
            rows, columns, 16 if rank <= 16 else 32,
        )  # fmt: skip
        if has_gradient:
            ctx.save_for_backward(inputs, scale * products[:, outputs:], *matrices)
            ctx.masters = masters_of(matrices[parts:])
            ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, *matrices = ctx.saved_tensors
        parts = len(matrices) // 3
        weights, downs, ups = (matrices[start : start + parts] for start in (0, parts, 2 * parts))
        d_parts = d_out.split([weight.shape[0] for weight in weights], 1)
        d_narrow = torch.cat([d_part @ up for d_part, up in zip(d_parts, ups, strict=True)], 1).mul_(ctx.scale)
        d_factors = list(_weight_gradients(d_narrow, inputs, ctx.masters[:parts], downs))
        for part, own in enumerate(narrow.chunk(parts, 1)):
            master = ctx.masters[parts + part : parts + part + 1]
            d_factors += _weight_gradients(d_parts[part], own, master, [ups[part]])
        for_inputs, for_residual, *_ = ctx.needs_input_grad
        d_inputs = (d_narrow @ joined(downs)).addmm_(d_out, joined(weights)) if for_inputs else None
        return d_inputs, d_out if for_residual else None, None, None, *[None] * parts, *d_factors


def _product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor | None = None
) -> Tensor:
    if residual is None:
        return nn.functional.linear(inputs, weight, bias)
    out = torch.addmm(residual, inputs, weight.T, out=out)
    return out if bias is None else out.add_(bias)


def _project_few(inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gated: bool) -> Tensor:
    count, size = inputs.shape
    lines = weight.shape[0]
    out = inputs.new_empty(count, lines // 2 if gated else lines)
    options = _few_options(count, lines, size, weight.itemsize)
    grid = cdiv(lines, options["COLUMNS"]), cdiv(count, options["ROWS"])
    kernels.project_few[grid](inputs, weight, bias, residual, out, count, size, out.shape[1], gated, **options)
    return out


def _few_options(count: int, outputs: int, inputs: int, itemsize: int) -> dict[str, int]:
    """Choose the tile size, aiming at about one tile for each of an H100's 132 multiprocessors."""
    rows = min(max(next_power_of_2(count), 16), 64)
    if outputs <= 2048:
        columns, step, stages = 16, 512 if rows < 64 else 256, 3
    elif outputs * cdiv(count, rows) <= 64 * 132:
        columns, step, stages = 64, 128, 5
    else:
        columns, step, stages = 128, 64, 8
    step = math.gcd(inputs, 2 * step // itemsize)
    stages = stages_that_fit(stages, (rows + columns) * step * itemsize)
    return {"ROWS": rows, "COLUMNS": columns, "STEP": step, "num_warps": 4, "num_stages": stages}


def _weight_gradients(
    d_out: Tensor, inputs: Tensor, masters: Sequence[Tensor], weights: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Add the gradients straight to those of the fp32 master weights if there are any, and else return them."""
    if (total := summed_gradient(masters)) is None:
        return (d_out.T @ inputs).split([weight.shape[0] for weight in weights])
    add_product(total, d_out.T, inputs)
    return [None] * len(weights)
