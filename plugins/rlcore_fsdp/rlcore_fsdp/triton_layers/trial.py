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
from rlcore_fsdp.attention import Unpackable, masked_attention
from rlcore_fsdp.probe import attempt
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.triton_launch import rehearsing
from rlcore_fsdp.triton_layers.layer import TritonLayer, can_run

log = logging.getLogger("rlcore.fsdp")

_TOKENS = 160
_ROWS_PER_EXPERT = 80  # With so many, experts take the kernels that they take in training.
_FEW_TOKENS = 12  # Decoding so few rows takes other kernels.


def adopt(transformer: Transformer, device: Device) -> None:
    """Try one layer of each kind that the Triton layers are written for, and switch over the kinds that pass."""
    layers = transformer.layers
    kinds = defaultdict(list)
    for layer in layers.modules:
        if can_run(layer):
            kinds[tuple((name, each.shape) for name, each in layer.named_parameters())].append(layer)
    for kind in kinds.values():
        if failure := attempt(functools.partial(_try, transformer, device, kind[0])):
            log.warning("%s runs through torch.compile, because %s.", type(kind[0]).__name__, failure)
        else:
            layers.on_triton |= {layer: TritonLayer(layer) for layer in kind}


def _try(transformer: Transformer, device: Device, layer: nn.Module) -> None:
    """Compare the outputs and gradients on random weights, since real ones could hide a fault, as LoRA's zeros do."""
    trial = _Trial(transformer, layer)
    everywhere = torch.ones(trial.tokens, dtype=torch.bool, device=transformer.device)
    with rehearsing(device), trial.on_triton():
        trial.gradients(everywhere)
        trial.updates()

    expected = trial.updates()
    with trial.on_triton():
        found = trial.updates()
    tolerance = 1e-4 if transformer.dtype == torch.float32 else 0.05
    agrees = [(a - b).norm(dim=1) <= tolerance * b.norm(dim=1) for a, b in zip(found, expected, strict=True)]
    differs = ~torch.cat(agrees)
    # In bf16, rounding alone can send a token to other experts.
    if differs.sum() > (len(differs) // 4 if hasattr(layer.mlp, "experts") else 0):
        raise Unpackable("its Triton form gives other outputs")

    expected = trial.gradients(agrees[0])
    with trial.on_triton():
        found = trial.gradients(agrees[0])
    if not all((a - b).norm() <= tolerance * b.norm() for a, b in zip(found, expected, strict=True)):
        raise Unpackable("its Triton form gives other gradients")


class _Trial:
    """Runs a layer on seeded random weights and inputs, with attention in plain torch."""

    def __init__(self, transformer: Transformer, layer: Any) -> None:
        self._transformer = transformer
        self._layer = layer
        generator = torch.Generator(transformer.device).manual_seed(0)
        draw = functools.partial(torch.randn, generator=generator, device=transformer.device, dtype=transformer.dtype)
        self.tokens = _TOKENS
        if router := getattr(layer.mlp, "gate", None):
            self.tokens = max(_TOKENS, _ROWS_PER_EXPERT * router.num_experts // router.top_k)
        self._weights = {}
        self._masters = {}  # Triton's kernels add to a master weight's gradient, and never read the weight.
        for name, parameter in layer.named_parameters():
            values: Any = draw(parameter.shape)
            values = values.mul_(parameter.shape[-1] ** -0.5) if parameter.ndim > 1 else 1 + values / 4
            self._weights[name] = values.requires_grad_(parameter.requires_grad)
            if hasattr(parameter, "master"):
                values.master = self._masters[values] = values.new_zeros((), dtype=torch.float32).expand(values.shape)
        self._states, self._d_out = draw(2, 1, self.tokens, transformer.config.hidden_size)
        self._angles = draw(1, self.tokens, layer.self_attn.head_dim)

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
        for has_gradient, tokens in ((True, self.tokens), (False, self.tokens), (False, _FEW_TOKENS)):
            states = self._states[:, :tokens]
            with torch.set_grad_enabled(has_gradient):
                updates.append((self._run(states.clone()).detach().float() - states)[0])
        return updates

    @torch.enable_grad()
    def gradients(self, counts: Tensor) -> list[Tensor]:
        """Return the gradients of the input and of the trained weights, from the tokens that count."""
        states = self._states.clone().requires_grad_()
        leaves = [states, *(weight for weight in self._weights.values() if weight.requires_grad)]
        returned = torch.autograd.grad(self._run(states), leaves, self._d_out * counts[:, None], allow_unused=True)
        gradients = []
        for leaf, gradient in zip(leaves, returned, strict=True):
            if gradient is None:
                gradient = self._masters[leaf].grad
                self._masters[leaf].grad = None
            gradients.append(gradient)
        return gradients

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
