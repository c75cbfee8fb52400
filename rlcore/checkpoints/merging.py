"""Adds a LoRA adapter into its base's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlcore.adapters import PREFIX
from rlcore.errors import UsageError
from rlcore.tensor_files import StoredTensor


def merged(
    base: Mapping[str, StoredTensor], adapter: Mapping[str, StoredTensor], settings: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """`settings` is the adapter's config."""
    if any(settings.get(option) for option in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "lora_bias")):
        raise UsageError("The adapter is no plain LoRA, as rlcore's own are. Merge it with peft.")
    tensors, scale = dict(base), settings["lora_alpha"] / settings["r"]
    for module in (name.removesuffix(".lora_A.weight") for name in adapter if name.endswith(".lora_A.weight")):
        down, up = adapter[f"{module}.lora_A.weight"], adapter[f"{module}.lora_B.weight"]
        name = f"{module.removeprefix(PREFIX)}.weight"
        # Some files leave a part of the name out.
        name = next(
            filter(base.__contains__, (name, name.partition(".")[2], name.replace(".language_model", ""))), name
        )
        shape = (up.shape[0], down.shape[1])[:: -1 if settings["fan_in_fan_out"] else 1]
        if name not in base or base[name].shape != shape:
            raise UsageError(f"The base has no weight of shape {shape} for {module}. Give the right one with --base.")
        tensors[name] = _sum(base[name], down, up, scale, settings["fan_in_fan_out"])
    return tensors


def _sum(weight: StoredTensor, down: StoredTensor, up: StoredTensor, scale: float, transposed: bool) -> StoredTensor:
    def rows(start: int, stop: int) -> Tensor:
        a, b = (factor.rows(0, factor.shape[0]).float() for factor in (down, up))
        left, right = (a.T, b.T) if transposed else (b, a)
        return weight.rows(start, stop).float().addmm(left[start:stop], right, alpha=scale)

    return StoredTensor(weight.shape, torch.float32, rows)
