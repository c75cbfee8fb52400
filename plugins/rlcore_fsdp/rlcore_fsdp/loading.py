"""Loads a transformers model, whole and unchanged."""

import re
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from rlcore import UsageError
from rlcore.config import ModelConfig


def load_model(settings: ModelConfig, dtype: torch.dtype) -> Any:
    """On the CPU."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            settings.path, dtype=dtype, trust_remote_code=settings.trust_remote_code, output_loading_info=True
        )
    except Exception as error:
        raise UsageError(
            f"model.path: {settings.path} does not load as a causal language model. Check that its weights "
            f"are there, whole, and match its config.\n{type(error).__name__}: {error}"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"model.path: {settings.path} lacks {len(missing)} of its weights, first {missing[0]}. "
            "They would be random, so fetch or save the model again."
        )
    if getattr(model, "hf_quantizer", None):
        raise UsageError(f"model.path: {settings.path} is quantised and cannot be trained. Use its full weights.")
    model.generation_config = GenerationConfig()  # its penalties and cut-offs would skew the samples
    return model.eval()  # dropout would make the trainer differ from the sampler


def compute_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By parameter: `dtype`, but for those that the architecture keeps in fp32."""
    kept = [re.compile(pattern.replace("*", ".*")) for pattern in model._keep_in_fp32_modules_strict or ()]
    return {name: torch.float32 if any(p.search(name) for p in kept) else dtype for name, _ in model.named_parameters()}
