"""Times the laptop workload on shared cores, whose speed drifts: python benchmarks/in_turns.py [TRL_SETTING]

rlcore and TRL take short turns, so that both meet the same conditions. Each is paused for half of the time, so
its measured step times are halved.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_step import prepare, rlcore_arguments, trl_arguments
from timed_run import read_steps

TURN_S = 2
WARM_UP_STEPS = 2  # TRL's second step includes its pause while rlcore starts.
TRL_STEPS = 5
MOST_STEPS = 100  # The data has rows for this many steps, so rlcore outlasts TRL.


class Trainer:
    """Runs a trainer in a process group of its own, which is paused between its turns."""

    def __init__(self, arguments: list[Any], folder: Path) -> None:
        self._file = folder / "metrics.jsonl"
        self._process = subprocess.Popen([sys.executable, *arguments], process_group=0)

    def step_times(self) -> list[float]:
        return [step["time/step"] for step in read_steps(self._file)]

    def take_turn(self) -> None:
        if self._process.poll() is not None:
            sys.exit("A trainer has ended early. Its error is above.")
        os.killpg(self._process.pid, signal.SIGCONT)
        time.sleep(TURN_S)
        os.killpg(self._process.pid, signal.SIGSTOP)

    def end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def compare(setting: str, folder: Path) -> None:
    settings = prepare("laptop", MOST_STEPS, folder)
    commands = {
        "trl": trl_arguments("laptop", setting, settings, folder / "trl"),
        "rlcore": rlcore_arguments(settings, folder / "rlcore"),
    }
    trainers = {}
    try:
        for name, command in commands.items():
            trainers[name] = Trainer(command, folder / name)
            while not trainers[name].step_times():
                trainers[name].take_turn()
        while len(trainers["trl"].step_times()) < TRL_STEPS:
            for trainer in trainers.values():
                trainer.take_turn()
    finally:
        for trainer in trainers.values():
            trainer.end()
    theirs, ours = (fmean(trainer.step_times()[WARM_UP_STEPS:]) / 2 for trainer in trainers.values())
    print(f"\nA step takes rlcore {ours:.1f} s, and TRL {theirs:.1f} s with {setting}: {theirs / ours:.2f}x.")


if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory() as scratch:
        compare(sys.argv[1] if len(sys.argv) > 1 else "static-cache", Path(scratch))
