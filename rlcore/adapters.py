"""What a LoRA run's engine, rollout and files must agree on."""

from typing import Any

from torch import nn

from rlcore.config import ModelConfig
from rlcore.errors import UsageError, suggest

PREFIX = "base_model.model."  # of the names in an adapter's file


def lora_config(settings: ModelConfig, model: Any) -> Any:
    """peft's, for a transformers model that has no adapters yet."""
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    linear = {
        name.rpartition(".")[2]: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not head
    }
    for unknown in set(settings.lora_targets) - set(linear):
        raise UsageError(f"model.lora_targets: the model's layers have no linear {unknown}. {suggest(unknown, linear)}")
    return LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=settings.location,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=sorted(settings.lora_targets or linear),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
