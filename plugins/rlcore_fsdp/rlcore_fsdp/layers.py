"""Runs a model's decoder layers compiled or recomputed, without a change to their code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlcore.runtime import many_variants
from rlcore_fsdp.joined import join_linears
from rlcore_fsdp.recurrent import mixers
from rlcore_fsdp.recurrent.mixers import Recurrence

# Inductor sums a norm's weight gradient over blocks of up to 16 tokens, and does not mask a partial block's idle rows.
# Gemma 4's norm is infinite there, so a compiled row has to fill its blocks.
ROW_MULTIPLE = 16


class Layers:
    """Finds a model's layers and wraps their forward passes, to compile them or to checkpoint their activations."""

    def __init__(self, model: Any) -> None:
        named = getattr(model, "_no_split_modules", None) or ()
        stacked = (layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack)
        self.modules = [m for m in stacked if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in named]
        self.static: set[nn.Module] = set()  # These layers compile into a single graph.
        # In a compiled pass, each of these layers is replaced by its TritonLayer.
        self.on_triton: dict[nn.Module, Any] = {}
        self._mixers = {layer: mixers.install(layer) for layer in self.modules}
        self.has_mixers = any(self._mixers.values())
        # rlcore_fsdp.probe sets this to the last layer's MLP, if no token's output depends on another's there.
        self.last_mlp: nn.Module | None = None
        self.prepare(False, False, None)
        for layer in self.modules:
            layer.forward = functools.partial(self._forward, type(layer).forward, layer)

    @property
    def are_all_on_triton(self) -> bool:
        """Whether every layer has a TritonLayer, so that no pass needs torch.compile."""
        return 0 < len(self.on_triton) == len(self.modules)

    def are_static(self, compiled: bool) -> bool:
        """Return whether no layer reads a result on the host, so that a CUDA graph can hold a whole forward pass."""
        static = self.static.union(self.on_triton) if compiled else self.static
        return 0 < len(static) == len(self.modules)

    def can_narrow(self, compiled: bool) -> bool:
        """Return whether the last layer skips the tokens that are not read.

        Under torch.compile it does not, since that would need a second, slow compilation of the layer.
        """
        if self.last_mlp is None:
            return False
        return not compiled or self.modules[-1] in self.on_triton or self.modules[-1] not in self.static

    def prepare(
        self, compiled: bool, recomputed: bool, recurrence: Recurrence | None, read: Tensor | None = None
    ) -> None:
        """Set how the next forward pass runs the layers. `read` indexes the tokens whose outputs are needed."""
        self._read = read
        self.compiled = compiled
        self.recomputed = recomputed
        self._recurrence = recurrence

    def _forward(self, forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recurrence = self._recurrence  # A later pass may replace the attribute before this one is recomputed.
        can_compile = layer in self.static and (not self._mixers[layer] or getattr(recurrence, "compiles", False))
        call: Callable[..., Any] = _call_compiled if self.compiled and can_compile else _call
        read = self._read if layer is self.modules[-1] else None
        if self.compiled and layer in self.on_triton:
            call = functools.partial(_call_on_triton, self.on_triton[layer], read)
        elif call is _call and self.last_mlp is not None and read is not None:
            call = functools.partial(_call_narrowed, self.last_mlp, read)

        def run(*args: Any) -> Any:
            for mixer in self._mixers[layer]:
                mixer.recurrence = recurrence
            return call(forward, layer, *args, **kwargs)

        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
        return run(*args)


def _call(forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(layer, *args, **kwargs)


def _call_on_triton(
    triton_layer: Callable[..., Any], read: Tensor | None, forward: Any, layer: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    return triton_layer(*args, read=read, **kwargs)


def _call_narrowed(mlp: nn.Module, read: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a layer whose MLP computes only the tokens in `read`, and gives zeros for the others."""
    shapes = []

    def narrow(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0].index_select(-2, read)

    def widen(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(shapes.pop()).index_copy(-2, read, output)

    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen):
        return _call(*args, **kwargs)


def _call_compiled(forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a layer compiled. Weights are graph inputs, so one compilation serves all similar layers at every length."""
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    row = tensors[0].shape[:2]
    if row[1] < 2:  # The compiler would specialise on a size of 1.
        return forward(layer, *args, **kwargs)
    for tensor in tensors:
        if tensor.shape[:2] == row or tensor.shape == row[1:]:
            torch._dynamo.maybe_mark_dynamic(tensor, min(1, tensor.ndim - 1))
    for shared in (kwargs.get("shared_kv_states") or {}).values():  # These are an earlier layer's keys and values.
        for tensor in shared:
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
    with many_variants():
        return _compiled()(forward, layer, *args, **kwargs)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_call, dynamic=False, backend=_inductor)


def _inductor(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    if not torch.is_grad_enabled():
        join_linears(graph, inputs)
    # In strict mode, that fusion depends on the number of tokens, and a layer would compile again as that changes.
    # So does the padding of matrix products.
    options = {"triton.mix_order_reduction_non_strict_mode": True, "shape_padding": False}
    return torch._inductor.compile(graph, inputs, options)
