"""Metrics on the console and in metrics.jsonl."""

import json
import math
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich import console, progress, table

from rlcore.config import Config
from rlcore.contracts import LoggerCapability, Metrics

_SHOWN = {
    "reward/mean": "reward",
    "accuracy": "accuracy",
    "teacher_kl": "teacher",
    "loss": "loss",
    "critic/loss": "critic",
    "grad_norm": "grad",
    "response/length": "length",
    "logprob_gap/mean": "gap",
    "perf/mfu": "mfu",
    "time/step": "seconds",
}


@dataclass
class File:
    supports = (LoggerCapability.INLINE,)  # checkpoints copy the file, so it must be up to date

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        self._path = folder / "metrics.jsonl"

    def log(self, step: int, metrics: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a") as file:
            print(json.dumps({"step": step, **finite}), file=file)

    def close(self) -> None:
        pass


@dataclass
class Console:
    """A progress bar on a terminal, and a line a step elsewhere."""

    supports = (LoggerCapability.INLINE,)

    def __post_init__(self) -> None:
        self._bar: progress.Progress | None = None

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        self._total = total_steps
        self._first: tuple[int, float] | None = None
        if total_steps and sys.stdout.isatty():
            rest = table.Column(ratio=1, no_wrap=True)  # the figures yield to the bar on a narrow terminal
            columns = progress.BarColumn(16), progress.TextColumn("{task.description}", markup=False, table_column=rest)
            self._bar = progress.Progress(*columns, console=console.Console(), refresh_per_second=2, expand=True)
            self._task = self._bar.add_task("starting", total=total_steps)
            self._bar.start()

    def log(self, step: int, metrics: Metrics) -> None:
        with suppress(OSError):  # a run whose terminal has been closed must still get to save
            self._print(step, metrics)

    def close(self) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def _print(self, step: int, metrics: Metrics) -> None:
        if "loss" in metrics:
            figures = "  ".join(f"{label} {metrics[name]:.3g}" for name, label in _SHOWN.items() if name in metrics)
            line = f"step {step}/{self._total}  {self._time_left(step, metrics)} left  {figures}"
            if self._bar:
                self._bar.update(self._task, completed=step, description=line)
            else:
                print(line, flush=True)
        if "val/count" in metrics:
            shown = {label: metrics[f"val/{name}"] for name, label in _SHOWN.items() if f"val/{name}" in metrics}
            figures = "  ".join(f"{label} {value:.3g}" for label, value in shown.items())
            print(f"validation at step {step}  {figures}  count {metrics['val/count']}", flush=True)

    def _time_left(self, step: int, metrics: Metrics) -> timedelta:
        # Paced from the end of the first step, which pays for compiling.
        first, ended = self._first = self._first or (step, time.monotonic())
        pace = (time.monotonic() - ended) / (step - first) if step > first else metrics.get("time/step", 0)
        return timedelta(seconds=round(pace * (self._total - step)))
