"""Asynchrony under long-tailed episodes, on the real loop with the fsdp engine and the native rollout.

python benchmarks/long_tail.py steps [key=value ...]    steps an hour at staleness 0, 1 and 4
python benchmarks/long_tail.py turns                    the controller's time a turn, with 4,096 episodes at once
"""

import asyncio
import logging
import math
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from workloads import odd_share

import rlcore
from rlcore.config.options import Spelled
from rlcore.testing import tiny_model
from rlcore_fsdp.native.rollout import NativeRollout

TURNS = 4
SIGMA = math.log(10) / NormalDist().inv_cdf(0.99)  # the 99th percentile is then ten times the median


def waits(row: int, episode: int) -> list[float]:
    """In medians. They belong to the row, so that any ten steps in a row have the same ones."""
    draw = random.Random(f"{row} {episode}")
    return [draw.lognormvariate(0, SIGMA) for _ in range(TURNS - 1)]


@dataclass
class CallsATool:
    median_s: float = 0.0
    output: int = 16  # tokens
    _calls: Counter[int] = field(default_factory=Counter, init=False)

    async def __call__(self, prompt: rlcore.Prompt, policy: rlcore.Policy) -> rlcore.Episode:
        draw, trajectory = random.Random(policy.seed), rlcore.Trajectory(prompt.token_ids)
        self._calls[row := prompt.row["number"]] += 1
        for turn, wait in enumerate([0, *waits(row, self._calls[row] % 8)]):
            if turn:
                await asyncio.sleep(self.median_s * wait)
                trajectory.add_tokens(draw.choices(range(2, 250), k=self.output))
            response, reason = await policy.generate(trajectory, policy.sampling.max_new_tokens // TURNS)
        return rlcore.Episode([trajectory], response, reason)


def steps(folder: Path, overrides: dict[str, Any]) -> None:
    settings = {
        "model.path": str(tiny_model(folder / "model")),
        "data.train_files": [{"question": f"Question {number}?", "number": number} for number in range(320)],
        "sampler": "sequential",
        "rollout.max_new_tokens": 4 * TURNS,
        "algorithm.epochs": 6,  # so that, as with real sizes, training costs more than the calls for a few tokens
        "device": "cpu",
        "launcher": "ray",
        "rollout.colocate": False,  # a worker for each side, at every staleness
        "reward.function": odd_share,
        "trainer.save_freq": 0,
        "trainer.logger": [],
        "agent": CallsATool,
    }

    def measure(staleness: int, median_s: float, count: int) -> dict[str, float]:
        """Means over the steps after those that fill the pipeline, and before those that drain it."""
        own = {"algorithm.max_staleness": staleness, "agent.median_s": median_s}
        own |= {"trainer.total_steps": 1 + 2 * staleness + count, "trainer.output_dir": tempfile.mkdtemp(dir=folder)}
        lines = rlcore.run("grpo", settings | overrides | own).metrics[1 + staleness :][:count]
        return {name: fmean(line[name] for line in lines) for name in lines[0] if all(name in line for line in lines)}

    bare = measure(0, 0, 2)
    slowest = fmean(max(sum(waits(32 * step + n // 8, n % 8)) for n in range(256)) for step in range(10))
    median_s = (3 * bare["time/train"] - 0.2 * bare["time/generate"]) / slowest  # most sampling falls into the waits
    print(f"without waits: generate {bare['time/generate']:.2f} s, train {bare['time/train']:.2f} s", flush=True)
    print(f"median wait {median_s:.3f} s\nstaleness  step  waiting  train   sync  trainer idle  rollout idle  speed-up")
    synchronous = measure(0, median_s, 10)
    for staleness in (0, 4, 1):
        found = measure(staleness, median_s, 10) if staleness else synchronous
        times = "".join(f"{found[f'time/{phase}']:7.2f}" for phase in ("step", "generate", "train", "sync"))
        idle = f"{found['perf/trainer_idle']:14.0%}{found['perf/rollout_idle']:14.0%}"
        print(f"{staleness:9}{times}{idle}{synchronous['time/step'] / found['time/step']:10.2f}", flush=True)


@dataclass
class Instant(NativeRollout):
    """Costs nothing, so that what is left is the controller's."""

    async def generate(self, request: rlcore.Request) -> rlcore.Generation:
        count = request.sampling.max_new_tokens
        ids = [2 + (request.seed >> shift) % 250 for shift in range(count - 1)] + [1]
        return rlcore.Generation(ids, [-1.0] * count, [0] * count, "stop")


@dataclass
class Chats:
    async def __call__(self, prompt: rlcore.Prompt, policy: rlcore.Policy) -> rlcore.Episode:
        chat, draw = rlcore.Conversation.of(prompt, policy), random.Random(policy.seed)
        for turn in range(TURNS):
            if turn:
                await asyncio.sleep(0.1 * draw.lognormvariate(0, SIGMA))
                chat.add({"role": "tool", "content": "The tool's output. " * 4})
            await chat.reply(32)
        return chat.episode()


def turns(folder: Path) -> None:
    rows = [{"question": f"Question {number}. " * 8, "number": number} for number in range(512)]
    settings = {"model.path": str(tiny_model(folder / "model")), "data.val_files": rows, "val.n": 8, "rollout": Instant}
    settings |= {"reward.function": odd_share, "reward.timeout_s": None, "trainer.logger": []}
    for agent in (CallsATool(0.1), Chats()):
        began = time.thread_time()
        rlcore.evaluate(
            "grpo", settings | {"agent": agent, "rollout.max_new_tokens": 128, "trainer.output_dir": folder}
        )
        print(f"{type(agent).__name__}: {(time.thread_time() - began) / (4096 * TURNS) * 1000:.2f} ms a turn")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "steps":
            steps(Path(scratch), {key: Spelled(value) for key, value in (w.split("=", 1) for w in sys.argv[2:])})
        else:
            turns(Path(scratch))
