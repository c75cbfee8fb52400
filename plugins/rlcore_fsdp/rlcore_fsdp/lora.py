"""Adds LoRA adapters to a model with peft's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlcore.config import ModelConfig
from rlcore.model import lora_config
from rlcore.weights import ADAPTER


def add_adapters(model: Any, settings: ModelConfig) -> None:
    """Inject the adapters in place, which freezes every other parameter."""
    from peft import inject_adapter_in_model

    inject_adapter_in_model(lora_config(settings, model), model, ADAPTER)


def base_name(name: str) -> str:
    """Return the name that a parameter had before its layer got an adapter."""
    return name.replace(".base_layer.", ".")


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
