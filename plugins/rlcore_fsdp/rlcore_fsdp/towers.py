"""The two halves of a vision-language model."""

from typing import Any

from torch import nn

from rlcore import UsageError
from rlcore.vision import takes_media

QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_SMOL = ("idefics3", "smolvlm")


def check_family(config: Any) -> None:
    if takes_media(config) and config.model_type not in QWEN + _SMOL:
        raise UsageError(
            f"model.path is a vision-language model of the type {config.model_type}, which rlcore-fsdp cannot train. "
            f"Choose one of these types: {', '.join(QWEN + _SMOL)}."
        )


def language_tower(model: Any) -> Any:
    """Of a model of text, all of it."""
    return model.model.get_decoder() if takes_media(model.config) else model


def vision_tower(model: Any) -> nn.ModuleList:
    """The encoder, and its projection into the text's space."""
    parts = model.model.children() if takes_media(model.config) else ()
    return nn.ModuleList(part for part in parts if part is not language_tower(model))
