"""The contract of a kind of hardware."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rlcore.contracts.capability import Capability

if TYPE_CHECKING:
    import torch

    from rlcore.fused_ops import FusedOps


class Device(Protocol):
    """A device describes one kind of hardware to the core and to engines."""

    @staticmethod
    def available() -> bool:
        """Return whether this machine has such a device."""

    @property
    def collective_backend(self) -> str:
        """The name of its torch.distributed backend."""

    @property
    def visible_devices_variable(self) -> str | None:
        """The environment variable that limits which devices a process sees, if there is one."""

    @property
    def ray_resource(self) -> str:
        """The resource of which each of Ray's workers reserves one."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype to compute in."""

    @property
    def peak_flops(self) -> float | None:
        """Peak FLOP/s in the compute dtype, or None if unknown."""

    def activate(self) -> torch.device:
        """Make this the calling thread's device. The variable LOCAL_RANK says which of the visible ones it is."""

    def profile(self, file: Path) -> AbstractContextManager[Any]:
        """Return a context that writes a trace of what this process does within it."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def memory(self) -> tuple[int, int]:
        """Return the bytes that this process could still allocate, and the device's total."""

    def peak_memory(self) -> int:
        """Return the most bytes that this process has held."""


class FusingDevice(Protocol):
    """The method of a device with kernels of its own."""

    def fused_ops(self) -> FusedOps:
        """Return its replacements for common operations."""


class BackendDevice(Protocol):
    """The methods of a device on which libraries need adapting."""

    def prepare_backend(self, package: str) -> None:
        """Adapt a library to this device, before an engine imports it."""

    def server_settings(self, package: str) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the flags and the environment variables for that library's servers."""


class DiagnosingDevice(Protocol):
    """The method of a device that can say why it is unavailable."""

    def missing(self) -> list[str]:
        """Return a sentence for each thing that this machine lacks."""


class DeviceCapability(Capability):
    """What a device may declare."""

    COMPILE = "compile", "`torch.compile` works on it, and pays."
    FLEX_ATTENTION = "flex_attention", "torch's flex_attention runs on it."
    GROUPED_MM = "grouped_mm", "torch's grouped matrix product runs on it in bf16."
    TRITON = "triton", "Triton kernels run on it."
    CUDA_GRAPHS = "cuda_graphs", "It can capture and replay CUDA graphs."
    FUSED_OPS = "fused_ops", "It brings kernels of its own for common operations.", FusingDevice
    BACKENDS = "backends", "It adapts libraries such as Megatron and vLLM to itself.", BackendDevice
    DIAGNOSIS = "diagnosis", "It tells `rlcore doctor` what this machine lacks.", DiagnosingDevice
