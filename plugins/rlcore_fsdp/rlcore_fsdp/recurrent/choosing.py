"""Chooses between the Triton kernels and plain torch for a model's recurrent layers."""

import logging
from dataclasses import astuple, replace
from math import lcm
from typing import Any

import torch

from rlcore.contracts import Device, DeviceCapability, supports
from rlcore_fsdp.needs import LayerNeeds
from rlcore_fsdp.recurrent.plain import PlainRecurrence

log = logging.getLogger("rlcore.fsdp")


def recurrence_kind(needs: LayerNeeds, device: Device, dtype: torch.dtype, ranks: int) -> Any:
    """Return the Recurrence class for training: Triton's if its kernels pass their trial, or else plain torch's."""
    if not kernels_are_right(needs, device, dtype, ranks):
        return PlainRecurrence
    from rlcore_fsdp.recurrent.triton_ops import TritonRecurrence

    return TritonRecurrence


def kernels_are_right(needs: LayerNeeds, device: Device, dtype: torch.dtype, ranks: int = 1) -> bool:
    """Return whether the kernels match plain torch's outputs and gradients, at one Ulysses rank's shapes.

    Some releases of Triton miscompile such kernels, for some shapes on some GPUs.
    """
    if not (needs.has_state and supports(device, DeviceCapability.TRITON)):
        return False
    from rlcore_fsdp.recurrent.trial import convolution_is_right, scan_is_right

    own = device.activate()
    convolutions = {replace(shape, channels=shape.channels // ranks) for shape in needs.convolutions}
    scans = {replace(s, key_heads=lcm(s.key_heads, ranks) // ranks, heads=s.heads // ranks) for s in needs.scans}
    wrong: list[object] = [shape for shape in convolutions if not convolution_is_right(own, dtype, *astuple(shape))]
    wrong += [shape for shape in scans if not scan_is_right(own, dtype, *astuple(shape))]
    if wrong:
        log.warning("The kernels for %s fail their trial on this device, so plain torch runs instead.", wrong[0])
    return not wrong
