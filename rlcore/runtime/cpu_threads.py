"""Lends a worker its share of the machine's cores, for work that is offloaded from its device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_cpu_threads(device: torch.device, is_needed: bool = True) -> Iterator[None]:
    """Raise torch's CPU threads inside this context. torchrun and Ray both start a worker with only one."""
    before = torch.get_num_threads()
    if is_needed and device.type != "cpu":
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.accelerator.device_count() or 1)
        torch.set_num_threads(max(before, len(os.sched_getaffinity(0)) // neighbours))
    try:
        yield
    finally:
        torch.set_num_threads(before)
