"""Puts the Triton layers in place of a model's own, where a trial on this device shows that they are equal."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.contracts import Device
from rlcore.weights import ADAPTER
from rlcore_fsdp.attention import Unpackable, masked_attention
from rlcore_fsdp.probe import attempt
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.triton_launch import rehearsing
from rlcore_fsdp.triton_layers.layer import TritonLayer, can_run

log = logging.getLogger("rlcore.fsdp")

_TOKENS = 160
_ROWS_PER_EXPERT = 80  # With this many rows, experts use the same large tiles as in training.
_FEW_TOKENS = 12  # A batch this small uses the kernels for decoding.


def adopt(transformer: Transformer, device: Device) -> None:
    """Try one layer of each kind that the Triton layers are written for, and switch over the kinds that pass."""
    layers = transformer.layers
    kinds = defaultdict(list)
    for layer in layers.modules:
        if can_run(layer):
            kinds[tuple((name, each.shape) for name, each in layer.named_parameters())].append(layer)
    for kind in kinds.values():
        if failure := attempt(functools.partial(_try, transformer, device, kind[0])):
            log.warning("%s keeps transformers' code, because %s.", type(kind[0]).__name__, failure)
        else:
            layers.on_triton |= {layer: TritonLayer(layer) for layer in kind}


def _try(transformer: Transformer, device: Device, layer: nn.Module) -> None:
    """Compare the outputs and gradients on random weights, since real ones could hide a fault, as LoRA's zeros do."""
    trial = _Trial(transformer, layer)
    with rehearsing(device), trial.on_triton():
        trial.gradients()
        trial.updates()

    tolerance = 1e-4 if transformer.dtype == torch.float32 else 0.05
    for name, compute in (("outputs", trial.updates), ("gradients", trial.gradients)):
        expected = compute()
        with trial.on_triton():
            found = compute()
        for ours, theirs in zip(found, expected, strict=True):
            if not ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all():
                raise Unpackable(f"its Triton form gives other {name}")


class _Trial:
    """Runs a layer on seeded random weights and inputs, with attention in plain torch."""

    def __init__(self, transformer: Transformer, layer: Any) -> None:
        self._transformer = transformer
        self._layer = layer
        generator = torch.Generator(transformer.device).manual_seed(0)
        draw = functools.partial(torch.randn, generator=generator, device=transformer.device, dtype=transformer.dtype)
        router = getattr(layer.mlp, "gate", None)
        self._tokens = max(_TOKENS, _ROWS_PER_EXPERT * router.num_experts // router.top_k) if router else _TOKENS
        self._states, self._d_out = draw(2, 1, self._tokens, transformer.config.hidden_size)
        self._states /= 4  # Otherwise rounding the residual stream would blur what the layer adds to it.
        self._angles = draw(1, self._tokens, layer.self_attn.head_dim)
        self._weights: dict[str, Any] = {}
        for name, parameter in layer.named_parameters():
            values = draw(parameter.shape)
            self._weights[name] = values.mul_(values.shape[-1] ** -0.5) if values.ndim > 1 else (values / 4).exp()
            if ".lora_B." in name:  # A larger update would sharpen attention so much that rounding fails the trial.
                self._weights[name] /= 2 * layer.get_submodule(name.partition(".lora_B.")[0]).scaling[ADAPTER]
        if router:
            self._separate_experts(router.num_experts, router.top_k)
        for name, parameter in layer.named_parameters():
            weight = self._weights[name].requires_grad_(parameter.requires_grad)
            if hasattr(parameter, "master"):  # The kernels add to a master weight's gradient, and never read it.
                weight.master = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)

    @contextmanager
    def on_triton(self) -> Iterator[None]:
        on_triton = self._transformer.layers.on_triton
        on_triton[self._layer] = TritonLayer(self._layer)
        try:
            yield
        finally:
            del on_triton[self._layer]

    def updates(self) -> list[Tensor]:
        """Return what the layer adds to its input in training, in a prefill and in decoding."""
        updates = []
        for has_gradient, tokens in ((True, self._tokens), (False, self._tokens), (False, _FEW_TOKENS)):
            states = self._states[:, :tokens]
            with torch.set_grad_enabled(has_gradient):
                updates.append((self._run(states.clone()).detach().float() - states)[0])
        return updates

    @torch.enable_grad()
    def gradients(self) -> list[Tensor]:
        """Return the gradients of the input and of the trained weights, each as one row."""
        states = self._states.clone().requires_grad_()
        leaves: list[Any] = [states, *(weight for weight in self._weights.values() if weight.requires_grad)]
        returned = torch.autograd.grad(self._run(states), leaves, self._d_out, allow_unused=True)
        gradients = []
        for leaf, gradient in zip(leaves, returned, strict=True):
            if gradient is None:
                gradient = leaf.master.grad
                leaf.master.grad = None
            gradients.append(gradient.reshape(1, -1))
        return gradients

    def _separate_experts(self, count: int, top: int) -> None:
        """Give the router such large margins that rounding cannot change a token's experts.

        Each expert's logit becomes one channel of the input, which attention leaves unchanged. That channel is
        positive for the chosen experts, and negative for all others.
        """
        channels = self._states[0, :, :count]
        signs = -torch.ones_like(channels).scatter(1, channels.topk(top).indices, -1)
        channels.copy_(signs * (channels.abs() + 0.1))
        nn.init.eye_(self._weights["mlp.gate.weight"])
        for name, weight in self._weights.items():
            if "o_proj" in name and "lora_A" not in name:
                weight[:count] = 0

    def _run(self, states: Tensor) -> Tensor:
        tokens = states.shape[1]
        causal = torch.ones(tokens, tokens, dtype=torch.bool, device=states.device).tril()
        angles = self._angles[:, :tokens]
        inputs = {
            "attention_mask": functools.partial(masked_attention, visible=causal),
            "position_embeddings": (angles.cos(), angles.sin()),
        }
        self._transformer.prepare_packed(compiled=self._layer in self._transformer.layers.on_triton)
        return torch.func.functional_call(self._layer, self._weights, (states,), inputs)
