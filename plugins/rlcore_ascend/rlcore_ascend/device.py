"""Drives an Ascend NPU through torch_npu, which is imported only where it is installed."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from rlcore import UsageError
from rlcore.config import Positive
from rlcore.contracts import DeviceCapability
from rlcore.fused_ops import FusedOps
from rlcore_ascend import ops

log = logging.getLogger("rlcore.ascend")

# These are estimates: cube cores x 8,192 operations a cycle x the clock. The first matching name counts.
_BF16_TFLOPS = {"910B2": 354, "910B3": 295, "910B4": 246, "910_939": 354}
# Weights stay in the plain layout, since an update cannot be copied into the blocked one (FRACTAL_NZ).
_SERVERS: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "vllm": (
        {"additional_config": {"rl_config": {"enabled": True}}},
        {"VLLM_ASCEND_ENABLE_NZ": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
    ),
    "sglang": (
        {"attention_backend": "ascend", "lora_backend": "ascend"},
        {"SGLANG_NPU_DISABLE_ACL_FORMAT_WEIGHT": "1"},
    ),
}
_PORT_RANGES = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")


@dataclass
class Npu:
    """Runs on Ascend NPUs in bf16, with HCCL collectives and torch_npu's fused ops."""

    # The peak TFLOP/s from which perf/mfu is computed. If unset, it is looked up by the NPU's name.
    peak_tflops: Positive | None = None
    plain_ops: list[str] = field(default_factory=list)  # The names of fused ops that should run in plain torch instead.

    collective_backend = "hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"
    dtype = torch.bfloat16
    supports = frozenset({DeviceCapability.FUSED_OPS, DeviceCapability.BACKENDS, DeviceCapability.DIAGNOSIS})

    def __post_init__(self) -> None:
        if not set(self.plain_ops) <= set(names := [op.name for op in fields(FusedOps)]):
            raise ValueError(f"plain_ops must be among {', '.join(names)}.")

    @staticmethod
    def available() -> bool:
        """Return whether torch_npu finds an NPU, and warn if the machine has NPUs that it cannot use."""
        if (cause := _why_unusable()) and _has_chips():
            log.warning("This machine's NPUs are not used. %s", cause)
        return not cause

    def missing(self) -> list[str]:
        """Return what is missing among the driver, CANN and torch_npu, each with its remedy."""
        causes = [
            not _has_chips() and "There is no /dev/davinci*. Install the NPU driver, or give the container its NPUs.",
            "ASCEND_HOME_PATH" not in os.environ and "CANN is not set up. Install it, and source its set_env.sh.",
            _why_unusable(),
        ]
        return [cause for cause in causes if cause]

    @property
    def peak_flops(self) -> float | None:
        """Peak bf16 FLOP/s, from `peak_tflops` or the NPU's name, or None if unknown."""
        name = _npu().get_device_name()
        tflops = self.peak_tflops or next((peak for kind, peak in _BF16_TFLOPS.items() if kind in name), None)
        return tflops and tflops * 1e12

    def activate(self) -> torch.device:
        """Make the NPU that LOCAL_RANK names the current one."""
        _npu().set_device(index := int(os.environ.get("LOCAL_RANK", 0)))
        return torch.device("npu", index)

    @contextmanager
    def profile(self, file: Path) -> Iterator[None]:
        """Record CPU and NPU activity with torch_npu's profiler, and write it as a Chrome trace."""
        library = import_module("torch_npu.profiler")
        with library.profile(activities=[library.ProfilerActivity.CPU, library.ProfilerActivity.NPU]) as profiler:
            yield
        profiler.export_chrome_trace(str(file))

    def synchronize(self) -> None:
        """Wait for the work that is queued on the current NPU."""
        _npu().synchronize()

    def memory(self) -> tuple[int, int]:
        """Return free and total bytes. Memory that torch's allocator has cached counts as free."""
        free, total = _npu().mem_get_info()
        return free + _npu().memory_reserved() - _npu().memory_allocated(), total

    def peak_memory(self) -> int:
        """Return the most bytes that torch has had allocated on this NPU."""
        return _npu().max_memory_allocated()

    def fused_ops(self) -> FusedOps:
        """Return torch_npu's kernels, except those listed in `plain_ops`."""
        return FusedOps(**{op.name: getattr(ops, op.name) for op in fields(FusedOps) if op.name not in self.plain_ops})

    def prepare_backend(self, package: str) -> None:
        """Import MindSpeed's patches before megatron-core is imported. Other packages need nothing."""
        if package != "megatron":
            return
        if not find_spec("mindspeed"):
            raise UsageError(
                "On an NPU, engine=megatron needs MindSpeed. Install its release for your megatron-core, "
                "or set engine=fsdp."
            )
        # MindSpeed would parse the command line as Megatron's.
        arguments = sys.argv
        sys.argv = arguments[:1]
        try:
            import_module("mindspeed.megatron_adaptor")
        finally:
            sys.argv = arguments

    def server_settings(self, package: str) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the flags and environment variables that vLLM or SGLang needs on an NPU."""
        flags, variables = _SERVERS.get(package, ({}, {}))
        # A server may share its NPU with the trainer, whose HCCL holds the default ports.
        ports = {name: os.environ.get(name, "auto") for name in _PORT_RANGES}
        # A sleeping server cannot release expandable segments.
        return dict(flags), variables | ports | {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False"}


def _npu() -> Any:
    """Return `torch.npu`. The import also registers the device type, its generator, its ops and HCCL."""
    return import_module("torch_npu").npu


def _has_chips() -> bool:
    return any(Path("/dev").glob("davinci[0-9]*"))


def _why_unusable() -> str | None:
    if not find_spec("torch_npu"):
        return "torch_npu is not installed. Where CANN is, install the extra `npu` of rlcore-ascend."
    try:
        return None if _npu().is_available() else "torch_npu finds no NPU. Check ASCEND_RT_VISIBLE_DEVICES and npu-smi."
    except Exception as error:
        return f"torch_npu does not load. Install the release for your torch and CANN. {' '.join(str(error).split())}"
