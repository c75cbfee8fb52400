"""Launches the convolution's kernels, as an operator with gradients that a compiled layer can call."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from rlcore_fsdp.recurrent import convolution_kernels as kernels

_FORWARD = {"ROWS": 16, "BLOCK": 256, "num_warps": 4}
_BACKWARD = {"ROWS": 32, "BLOCK": 64, "num_warps": 1}
_FORK_BLOCK = 512  # channels


@torch.library.custom_op("rlcore_fsdp::tree_convolution", mutates_args=())
def convolve(inputs: Tensor, taps: Tensor, nodes: Tensor, forks: Tensor) -> Tensor:
    """Convolve along a prefix tree, with tensors as convolution_kernels.py describes them.

    `forks` lists every token with several children, and may list others.
    """
    out = torch.empty_like(inputs)
    width, channels = taps.shape
    programs = cdiv(len(inputs), _FORWARD["ROWS"]) * cdiv(channels, _FORWARD["BLOCK"])
    kernels.convolve[(programs,)](inputs, taps, out, nodes, len(inputs), channels, width, **_FORWARD)
    return out


@convolve.register_fake
def _like_inputs(inputs: Tensor, *_: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


@torch.library.custom_op("rlcore_fsdp::tree_convolution_gradients", mutates_args=())
def _gradients(inputs: Tensor, taps: Tensor, nodes: Tensor, forks: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    width, channels = taps.shape
    tiles = cdiv(len(inputs), _BACKWARD["ROWS"])
    d_inputs = torch.empty_like(inputs)
    d_taps = taps.new_empty(tiles, width, channels)
    kernels.gradients[(tiles * cdiv(channels, _BACKWARD["BLOCK"]),)](
        inputs, taps, d_out, d_inputs, d_taps, nodes, len(inputs), channels, width, **_BACKWARD
    )
    kernels.gradients_at_forks[len(forks), width - 1, cdiv(channels, _FORK_BLOCK)](
        taps, d_out, d_inputs, nodes, forks, channels, width, _FORK_BLOCK
    )
    return d_inputs, d_taps.sum(0)


@_gradients.register_fake
def _like_inputs_and_taps(inputs: Tensor, taps: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), taps.new_empty(taps.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(*ctx.saved_tensors, d_out.contiguous()), None, None


convolve.register_autograd(_backward, setup_context=_save)
