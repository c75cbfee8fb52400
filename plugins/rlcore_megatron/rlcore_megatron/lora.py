"""Adds LoRA to Megatron's linear layers, with an adapter for each tensor of the files, under peft's names."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn

from rlcore.model import Model
from rlcore.weights import ADAPTER, StoredTensor, file_name, initial_factor
from rlcore_megatron.architectures import Source
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.files import LANGUAGE_MODEL
from rlcore_megatron.placement import Placed, place

# This collective runs between A and B, so that the adapter's output is partitioned as the layer's own is.
_EXCHANGES = {"rows": gather_from_sequence_parallel_region, "columns": reduce_scatter_to_sequence_parallel_region}


class Adapters:
    """Attaches LoRA matrices to the targeted layers with forward hooks. Routed experts get none."""

    def __init__(self, base: Sequence[Placed], blueprint: Blueprint) -> None:
        settings = blueprint.setup.model
        self._blueprint = blueprint
        files = blueprint.files
        model = Model(files.settings, files.outer_config or files.config, tokenizer=None)
        # peft names an adapter for its layer in memory, whose prefix may differ from that in the files.
        self._prefix = LANGUAGE_MODEL if any(name.startswith(LANGUAGE_MODEL) for name in model.shapes) else "model."
        targets = tuple(f".{target}.weight" for target in model.adapter_config.target_modules)
        self._scale = settings.lora_alpha / settings.lora_rank
        self.placed: list[Placed] = []
        self.initial: dict[str, StoredTensor] = {}
        for layer in base:
            chosen = [i for i, name in enumerate(layer.source.names) if f".{self._in_memory(name)}".endswith(targets)]
            if chosen and not layer.is_expert:
                layer.owner.adapters = nn.ModuleDict({str(index): self._add(layer, index) for index in chosen})
                layer.owner.register_forward_hook(functools.partial(self._adapt, layer))

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Skip the adapters inside this context, so that the base model runs."""
        scale = self._scale
        self._scale = 0.0
        try:
            yield
        finally:
            self._scale = scale

    def _in_memory(self, name: str) -> str:
        prefix = self._blueprint.files.prefix
        return self._prefix + name.removeprefix(prefix) if name.startswith(prefix) else name

    def _add(self, layer: Placed, index: int) -> nn.ParameterDict:
        """Make the adapter for one of the files' tensors that the layer concatenates."""
        part = next(part for part in layer.parts if part.name == layer.source.names[index])
        factors = nn.ParameterDict()
        setup = self._blueprint.setup
        module = self._in_memory(part.name).removesuffix(".weight")
        rank = setup.model.lora_rank
        for factor, shape, whole, split in (
            ("lora_A", (rank, layer.tensor.shape[1]), (rank, part.shape[1]), "columns"),
            ("lora_B", (_heights(layer)[index], rank), (part.shape[0], rank), "rows"),
        ):
            in_memory = f"{module}.{factor}.{ADAPTER}.weight"
            name = file_name(in_memory)
            self.initial[name] = _initial(in_memory, whole, setup.seed)
            factors[factor] = nn.Parameter(layer.tensor.new_empty(shape))
            sections = layer.source.sections if factor == "lora_B" and index == 0 else None
            source = Source((name,), layer.split if layer.split == split else None, sections)
            self.placed.append(place(name, factors, factors[factor], source, self.initial, self._blueprint))
        return factors

    def _adapt(self, layer: Placed, module: Any, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]) -> Any:
        if not self._scale:
            return outputs
        pieces = list(outputs[0].split(_heights(layer), -1))
        for index, factors in module.adapters.items():
            narrow = F.linear(inputs[0], factors["lora_A"])
            narrow = _EXCHANGES[layer.split](narrow, group=self._blueprint.groups.tp) if layer.split else narrow
            pieces[int(index)] = pieces[int(index)].add(F.linear(narrow, factors["lora_B"]), alpha=self._scale)
        return torch.cat(pieces, -1), outputs[1]


def _heights(layer: Placed) -> list[int]:
    """Return how many of the layer's rows come from each of the files' tensors."""
    return [sum(part.rows for part in layer.parts if part.name == name) for name in layer.source.names]


def _initial(name: str, shape: tuple[int, int], seed: int) -> StoredTensor:
    return StoredTensor(shape, torch.float32, lambda start, stop: initial_factor(name, shape, seed)[start:stop])
