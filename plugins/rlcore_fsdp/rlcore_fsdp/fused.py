"""Puts a device's fused ops into a transformers model."""

from typing import Any

from rlcore.contracts import Device


def fuse(model: Any, device: Device) -> None:
    pass
