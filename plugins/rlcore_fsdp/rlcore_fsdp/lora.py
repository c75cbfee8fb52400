"""Adds LoRA adapters to a model: peft's own layers, and for routed experts a faster form with peft's names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlcore import UsageError
from rlcore.config import ModelConfig
from rlcore.model import expert_matrices, lora_config
from rlcore.weights import ADAPTER, file_name, is_adapter, wrapper_names

_ALIGNED_RANK = 8  # Grouped products need rows of whole 16 bytes.


class ExpertAdapter(nn.Module):
    """Holds the LoRA matrices of one stack of experts, in the layout of peft's files.

    peft adds their product to the weights in every pass. These are applied to each expert's own rows instead.
    """

    def __init__(self, count: int, inputs: int, outputs: int, like: Tensor, settings: ModelConfig) -> None:
        super().__init__()
        self.rank = settings.lora_rank
        self.scaling = self._usual_scaling = settings.lora_alpha / settings.lora_rank
        factors = {"lora_A": (count * self.rank, inputs), "lora_B": (outputs, self.rank * count)}
        for name, shape in factors.items():
            holder = nn.Module()
            holder.weight = nn.Parameter(like.new_zeros(1).expand(shape))  # The loader fills it.
            setattr(self, name, nn.ModuleDict({ADAPTER: holder}))

    def factors(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Return [count, in, rank] and the scaled [count, rank, out] of the experts from `first` on."""
        down = self.get_submodule("lora_A")[ADAPTER].weight.unflatten(0, (-1, self.rank))  # type: ignore[index]
        up = self.get_submodule("lora_B")[ADAPTER].weight.unflatten(1, (self.rank, -1)).permute(2, 1, 0)  # type: ignore[index]
        own = slice(first, first + count)
        down, up = (F.pad(factor[own], (0, 0, 0, -self.rank % _ALIGNED_RANK)) for factor in (down, up))
        return down.mT, self.scaling * up

    def set_scale(self, adapter: str, scale: float) -> None:
        """Multiply the adapter's output by `scale`, as peft's layers do."""
        self.scaling = scale * self._usual_scaling


def add_adapters(model: Any, settings: ModelConfig, value_head: bool) -> dict[str, str]:
    """Inject the adapters in place and freeze all else. Return each matrix's name in the file, by that in memory."""
    from peft import inject_adapter_in_model

    config = lora_config(settings, model, value_head)
    stacks = expert_matrices(model) if config.target_parameters else {}
    model.requires_grad_(False)
    if config.target_modules:
        inject_adapter_in_model(replace(config, target_parameters=None, modules_to_save=None), model, ADAPTER)
    if any(hasattr(module, "parameter_name") for module in model.modules()):  # peft has wrapped a parameter.
        raise UsageError(
            "This release of peft would put the adapters of this model's MLPs on its routed experts. "
            "Install peft 0.22 or later."
        )
    names = {name: file_name(name) for name, _ in model.named_parameters() if is_adapter(name)}
    for stack, wrapper in wrapper_names(list(stacks)).items():
        place = _add_to_experts(model, stack, settings)
        for factor in (f"lora_A.{ADAPTER}.weight", f"lora_B.{ADAPTER}.weight"):
            names[f"{place}.{factor}"] = file_name(f"{wrapper}.{factor}")
    return names


def _add_to_experts(model: Any, stack: str, settings: ModelConfig) -> str:
    """Put the adapter beside the experts, so that it stays whole when they are divided between ranks."""
    path, _, name = stack.rpartition(".")
    block, _, own_name = path.rpartition(".")
    experts = model.get_submodule(path)
    weight = getattr(experts, name)
    count, *sizes = weight.shape
    inputs, outputs = sizes if experts.is_transposed else reversed(sizes)
    adapter = ExpertAdapter(count, inputs, outputs, weight, settings)
    model.get_submodule(block).add_module(f"{own_name}_{name}", adapter)
    vars(experts).setdefault("adapters", {})[name] = adapter
    return f"{block}.{own_name}_{name}"


def base_name(name: str) -> str:
    """Return the name that a parameter had before its layer got an adapter."""
    return name.replace(".base_layer.", ".")


def unwrapped(layer: Any) -> Any:
    """Return the layer under an adapter, or the layer itself if it has none."""
    return getattr(layer, "base_layer", layer)


def factors_of(layer: Any) -> dict[str, Any]:
    """Return an output layer's adapter as the fields of a Head, or nothing if it has none."""
    if not hasattr(layer, "lora_A"):
        return {}
    down, up = (factor[ADAPTER].weight for factor in (layer.lora_A, layer.lora_B))
    return {"down": down, "up": up, "adapter_scale": layer.scaling[ADAPTER]}


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """Scale the adapters to zero inside this context. peft's own switch also freezes them, which breaks FSDP."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    try:
        for layer in layers:
            layer.set_scale(ADAPTER, 0.0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1.0)


@torch.no_grad()
def swap(first: dict[str, Tensor], second: dict[str, Tensor]) -> None:
    """Exchange the values of two sets of LoRA matrices."""
    for name, tensor in first.items():
        kept = tensor.clone()
        tensor.copy_(second[name])
        second[name].copy_(kept)
