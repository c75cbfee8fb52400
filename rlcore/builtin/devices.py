"""The CPU and NVIDIA GPUs."""

import resource
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch


@dataclass
class Cpu:
    collective_backend = "gloo"
    visible_devices_variable = None
    ray_resource = "CPU"
    dtype = torch.float32

    @staticmethod
    def available() -> bool:
        return True

    def activate(self) -> torch.device:
        return torch.device("cpu")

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
    collective_backend = "nccl"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    ray_resource = "GPU"

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    @property
    def supports(self) -> set[str]:
        fast = self._is_recent() and find_spec("triton") is not None
        grouped = {"grouped_mm"} if torch.cuda.get_device_capability()[0] in (9, 10) else set()
        return {"compile", "flex_attention", "triton", "cuda_graphs", *grouped} if fast else set()

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._is_recent() else torch.float32

    def activate(self) -> torch.device:
        torch.cuda.set_device(0)
        return torch.device("cuda", 0)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def memory(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info()
        return free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated(), total

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated()

    def _is_recent(self) -> bool:
        return torch.cuda.get_device_capability() >= (8, 0)  # Ampere brought bf16
