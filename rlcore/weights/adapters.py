"""Defines the names and initial values that a LoRA run's engine, rollout and files must agree on."""

import torch
from torch import Tensor

from rlcore.runtime.seeds import derive_seed

PREFIX = "base_model.model."  # Every name in an adapter's file begins with this.
ADAPTER = "default"  # This is peft's name for a model's only adapter, and is part of the names in memory.


def is_adapter(name: str) -> bool:
    """Return whether a tensor's name, in memory or in a file, is that of a LoRA matrix."""
    return ".lora_" in name


def file_name(name: str) -> str:
    """Convert peft's name for a LoRA matrix in memory to its name in the adapter's file."""
    return PREFIX + name.replace(f".{ADAPTER}.", ".")


def initial_factor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Initialise a LoRA matrix as peft does, but identically on every engine, layout and device.

    `name` is its name in memory.
    """
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
