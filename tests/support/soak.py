"""Sends SIGKILL to a run at seeded random moments, and checks that every restart ends as if it had not.

python tests/support/soak.py KILLS [FOLDER]
"""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import scenarios
from runs import outcome

import rlcore

STEPS = 6


def unfinished_saves(folder):
    return [path for path in folder.glob("checkpoints/step_*") if not (path / "manifest.json").exists()]


def soak(kills, root):
    # Forked from one process that has imported everything, a restart takes a moment and not ten seconds.
    processes, draw = multiprocessing.get_context("forkserver"), random.Random(0)
    processes.set_forkserver_preload(
        ["rlcore.trainer.run", "rlcore_fsdp.native.rollout", "torch.distributed.checkpoint", "scenarios"]
    )
    settings = scenarios.grpo(root) | {"algorithm.kl_coef": 0.1, "trainer.logger": []}
    settings |= {"trainer.total_steps": STEPS, "trainer.save_freq": 1, "trainer.max_ckpt_to_keep": 1}

    def attempt(folder):
        process = processes.Process(target=rlcore.run, args=("grpo", settings | {"trainer.output_dir": folder}))
        process.start()
        return process, time.monotonic()

    process, began = attempt(root / "whole")
    process.join()
    duration, report = time.monotonic() - began, {"kills": 0, "inside a save": 0, "finished runs": 0}
    while True:
        folder = root / f"run-{report['finished runs']}"
        process, _ = attempt(folder)
        if report["kills"] < kills:
            process.join(draw.uniform(0, duration))
            if draw.random() < 0.7:  # on to the next save, and a little way into it
                known = set(folder.glob("checkpoints/step_*"))
                while process.is_alive() and not set(unfinished_saves(folder)) - known:
                    time.sleep(0.001)
                time.sleep(draw.uniform(0, 0.03))
            process.kill()
        process.join()
        if process.exitcode == -9:
            report["kills"] += 1
            report["inside a save"] += bool(unfinished_saves(folder))
            continue
        assert process.exitcode == 0
        assert outcome(folder) == outcome(root / "whole"), folder
        assert [line["step"] for line in outcome(folder)[0]] == list(range(1, STEPS + 1))
        report["finished runs"] += 1
        if report["kills"] == kills:
            return report


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(soak(int(sys.argv[1]), Path(sys.argv[2] if len(sys.argv) > 2 else scratch))))
