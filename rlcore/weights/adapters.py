"""What a LoRA run's engine, rollout and files must agree on."""

import torch
from torch import Tensor

from rlcore.runtime.seeds import derive_seed

PREFIX = "base_model.model."  # of the names in an adapter's file
ADAPTER = "default"  # peft's name for a model's only one, which is part of the names in memory


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def file_name(name: str) -> str:
    """Of a factor, from peft's name for it in memory."""
    return PREFIX + name.replace(f".{ADAPTER}.", ".")


def initial_factor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """By its name in memory. As peft has it, but the same in every engine and layout, and on every device."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
