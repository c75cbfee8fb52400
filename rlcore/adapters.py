"""What a LoRA run's engine, rollout and files must agree on."""

from typing import Any

import torch
from torch import Tensor, nn

from rlcore.config import ModelConfig
from rlcore.errors import UsageError, suggest
from rlcore.seeds import derive_seed
from rlcore.vision import is_multimodal, language_tower

PREFIX = "base_model.model."  # of the names in an adapter's file
ADAPTER = "default"  # peft's name for a model's only one, which is part of the names in memory
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # peft refuses to adapt their out_proj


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


def lora_config(settings: ModelConfig, model: Any) -> Any:
    """peft's, for a transformers model that has no adapters yet."""
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    linear = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, Conv1D) and m is not head}
    if has_towers := is_multimodal(model.config):  # only its language layers, by whole names, since others' are alike
        language = set(language_tower(model).modules())
        linear = {name: module for name, module in linear.items() if module in language}
    if model.config.model_type in _MAMBA_TYPES:
        linear = {name: module for name, module in linear.items() if not name.endswith(".out_proj")}
    kinds = {name.rpartition(".")[2] for name in linear}
    if not kinds:
        raise UsageError("model.path has no linear layer that can take an adapter. Set model.lora_rank=0.")
    if unknown := min(set(settings.lora_targets) - kinds, default=None):
        raise UsageError(f"model.lora_targets: the model's layers have no linear {unknown}. {suggest(unknown, kinds)}")
    # peft would take a bare up_proj to mean the fused experts too, which are no linear layers.
    parts = 0 if has_towers else 2 if any(parameter.ndim > 2 for parameter in model.parameters()) else 1
    chosen = [name.split(".") for name in linear if name.rpartition(".")[2] in (settings.lora_targets or kinds)]
    return LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=settings.location,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=sorted({".".join(name[-parts:]) for name in chosen}),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
