"""These loggers write metrics to the console and to metrics.jsonl."""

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
    """Appends each step's metrics to metrics.jsonl in the run's folder."""

    supports = (LoggerCapability.INLINE,)  # checkpoints copy the file, so it must be up to date

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Choose the file, without truncating it, so that a resumed run appends."""
        self._path = folder / "metrics.jsonl"

    def log(self, step: int, metrics: Metrics) -> None:
        """Append one line of JSON, with null for a value that is not finite."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a") as file:
            print(json.dumps({"step": step, **finite}), file=file)

    def close(self) -> None:
        """Do nothing, since the file is closed after each line."""


@dataclass
class Console:
    """Shows a progress bar on a terminal, and prints one line for each step elsewhere."""

    supports = (LoggerCapability.INLINE,)

    def __post_init__(self) -> None:
        self._bar: progress.Progress | None = None

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Show the progress bar, if this is a training run on a terminal."""
        self._total = total_steps
        self._first: tuple[int, float] | None = None
        if total_steps and sys.stdout.isatty():
            rest = table.Column(ratio=1, no_wrap=True)  # on a narrow terminal, the figures are cut and the bar stays
            columns = progress.BarColumn(16), progress.TextColumn("{task.description}", markup=False, table_column=rest)
            self._bar = progress.Progress(*columns, console=console.Console(), refresh_per_second=2, expand=True)
            self._task = self._bar.add_task("starting", total=total_steps)
            self._bar.start()

    def log(self, step: int, metrics: Metrics) -> None:
        """Show the main figures of a training step or a validation."""
        with suppress(OSError):  # a run whose terminal has been closed must still get to save
            self._print(step, metrics)

    def close(self) -> None:
        """Stop the progress bar, if there is one."""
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
        # The pace is measured from the end of the first step, which includes compiling.
        self._first = self._first or (step, time.monotonic())
        first, ended = self._first
        pace = (time.monotonic() - ended) / (step - first) if step > first else metrics.get("time/step", 0)
        return timedelta(seconds=round(pace * (self._total - step)))
