"""TRL at its fast settings, reporting in rlcore's metrics.jsonl."""

import json
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import TrainerCallback

from rlcore.builtin.devices import Cpu, Cuda

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL's trainers report their use
DEVICE = Cuda() if Cuda.available() else Cpu()


def fast_settings(folder: Path) -> dict[str, Any]:
    """No recomputation, no saving, and bf16 weights on a GPU."""
    quiet = {"output_dir": str(folder), "report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    loading = {"dtype": DEVICE.dtype, "use_kernels": False}  # which would be downloaded
    precision = {"bf16": DEVICE.dtype == torch.bfloat16, "model_init_kwargs": loading}
    return {**quiet, **precision, "use_cpu": not Cuda.available(), "gradient_checkpointing": False}


class Timer(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.file, self.metrics = folder / "metrics.jsonl", dict[str, float]()

    def elapsed(self) -> float:
        DEVICE.synchronize()
        return time.perf_counter() - self.began

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        DEVICE.synchronize()
        self.began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        step = self.elapsed()
        line = {"time/step": step, "time/train": step - self.metrics.get("time/generate", 0)}
        with self.file.open("a") as file:
            print(json.dumps(line | self.metrics | {"memory/peak_gib": DEVICE.peak_memory() / 2**30}), file=file)
