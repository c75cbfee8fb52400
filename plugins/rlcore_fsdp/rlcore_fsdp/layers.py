"""Runs a model's decoder layers compiled or recomputed, without a change to their code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlcore.compiling import many_variants
from rlcore_fsdp.joined import join_linears


class Layers:
    def __init__(self, model: Any) -> None:
        named = getattr(model, "_no_split_modules", None) or ()
        stacked = (layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack)
        self.modules = [m for m in stacked if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in named]
        self.compiled = self.recomputed = False  # for the next forward pass
        for layer in self.modules:
            layer.forward = functools.partial(self._forward, type(layer).forward, layer)

    def _forward(self, forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(_call_compiled if self.compiled else _call, forward, layer, **kwargs)
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)
        return call(*args)


def _call(forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(layer, *args, **kwargs)


def _call_compiled(forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Weights are inputs of the compiled code, so one compilation serves all like layers at every length."""
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    row = tensors[0].shape[:2]
    if row[1] < 2:  # the compiler treats this size as a case of its own
        return forward(layer, *args, **kwargs)
    for tensor in tensors:
        if tensor.shape[:2] == row or tensor.shape == row[1:]:
            torch._dynamo.maybe_mark_dynamic(tensor, min(1, tensor.ndim - 1))
    with many_variants():
        return _compiled()(forward, layer, *args, **kwargs)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_call, dynamic=False, backend=_inductor)


def _inductor(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    if not torch.is_grad_enabled():
        join_linears(graph, inputs)
    # In strict mode, that fusion depends on the number of tokens, and a layer would compile again as that changes.
    return torch._inductor.compile(graph, inputs, {"triton.mix_order_reduction_non_strict_mode": True})
