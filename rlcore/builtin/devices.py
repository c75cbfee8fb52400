"""The CPU and NVIDIA GPUs."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity

from rlcore.config import Positive
from rlcore.contracts import DeviceCapability

# NVIDIA's figures without sparsity. The first name that matches counts.
_BF16_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


@dataclass
class Cpu:
    peak_tflops: Positive | None = None  # of a worker, for perf/mfu

    collective_backend = "gloo"
    visible_devices_variable = None
    ray_resource = "CPU"
    dtype = torch.float32

    @staticmethod
    def available() -> bool:
        return True

    @property
    def peak_flops(self) -> float | None:
        return self.peak_tflops and self.peak_tflops * 1e12

    def activate(self) -> torch.device:
        return torch.device("cpu")

    def profile(self, file: Path) -> AbstractContextManager[Any]:
        return _trace(file, ProfilerActivity.CPU)

    def synchronize(self) -> None:
        pass

    def memory(self) -> tuple[int, int]:
        host, cgroup = psutil.virtual_memory(), Path("/sys/fs/cgroup/memory.max")
        limit = cgroup.read_text().strip() if cgroup.is_file() else ""  # a container's, which psutil cannot see
        total = min(host.total, int(limit)) if limit.isdigit() else host.total
        return min(host.available, total - psutil.Process().memory_info().rss), total

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass
class Cuda:
    peak_tflops: Positive | None = None  # for perf/mfu; found by the GPU's name if unset

    collective_backend = "nccl"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    ray_resource = "GPU"

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    @property
    def supports(self) -> set[str]:
        fast = self._is_recent() and find_spec("triton") is not None
        grouped = {DeviceCapability.GROUPED_MM} if torch.cuda.get_device_capability()[0] in (9, 10) else set()
        compiled = {DeviceCapability.COMPILE, DeviceCapability.FLEX_ATTENTION, DeviceCapability.TRITON}
        return {*compiled, DeviceCapability.CUDA_GRAPHS, *grouped} if fast else set()

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._is_recent() else torch.float32

    @property
    def peak_flops(self) -> float | None:
        name = torch.cuda.get_device_name()
        tflops = self.peak_tflops or next((peak for kind, peak in _BF16_TFLOPS.items() if kind in name), None)
        return tflops and tflops * 1e12

    def activate(self) -> torch.device:
        torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)))
        torch.backends.cuda.enable_cudnn_sdp(False)  # it takes a second to build a kernel, for every new length
        return torch.device("cuda", index)

    def profile(self, file: Path) -> AbstractContextManager[Any]:
        return _trace(file, ProfilerActivity.CPU, ProfilerActivity.CUDA)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def memory(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info()
        return free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated(), total

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated()

    def _is_recent(self) -> bool:
        return torch.cuda.get_device_capability() >= (8, 0)  # Ampere brought bf16


@contextmanager
def _trace(file: Path, *activities: ProfilerActivity) -> Iterator[None]:
    threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(activities=activities, experimental_config=threads, acc_events=False) as profiler:
        yield
    profiler.export_chrome_trace(str(file))
