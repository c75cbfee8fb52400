"""Runs a trainer in a process of its own, and reads the metrics.jsonl that it writes."""

import contextlib
import json
import math
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

ERROR_FILE = "error.txt"  # A process may leave the cause of its failure in this file, beside its metrics.


@dataclass
class TimedRun:
    steps: list[dict[str, Any]]
    launch: float  # The seconds from the command to the end of step 1.
    failure: str | None = None

    def figure(self, key: str) -> float:
        """Return the median of the steps after the first, or NaN if they lack that metric."""
        values = [step[key] for step in self.steps[1:] if step.get(key) is not None]
        return median(values) if values else math.nan


def run_steps(arguments: list[Any], folder: Path, steps: int, timeout: float = math.inf) -> TimedRun:
    """Run Python with these arguments until it has logged that many steps in `folder`.

    The process is then ended, because what is left, such as writing the final model, is not measured.
    """
    began = time.perf_counter()
    launch = math.nan
    process = subprocess.Popen([sys.executable, *arguments])
    try:
        while True:
            exit_code = process.poll()  # before the file is read, so that a last line is not missed
            logged = read_steps(folder / "metrics.jsonl")
            elapsed = time.perf_counter() - began
            if logged and math.isnan(launch):
                launch = elapsed
            if len(logged) >= steps:
                return TimedRun(logged[:steps], launch)
            if exit_code is not None:
                error = folder / ERROR_FILE
                cause = error.read_text() if error.exists() else f"exit code {exit_code}"
                return TimedRun(logged, launch, f"failed in step {len(logged) + 1}: {cause}")
            if elapsed > timeout:
                return TimedRun(logged, launch, f"timed out after {timeout:g} s, in step {len(logged) + 1}")
            time.sleep(0.1)
    finally:
        _end(process)


def read_steps(file: Path) -> list[dict[str, Any]]:
    text = file.read_text() if file.exists() else ""
    *whole_lines, _ = text.split("\n")
    return [json.loads(line) for line in whole_lines]


def _end(process: subprocess.Popen) -> None:
    """End the process and its workers. Waiting for it frees the GPU's memory for the next one."""
    if process.poll() is None:
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
    process.wait()
