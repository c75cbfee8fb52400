"""The controller's own time in a step of 8,192 episodes on 512 simulated ranks, and how evenly it loads them.

    python benchmarks/driver_time.py

The loop, the advantage, the plan, the metrics and the pickling of every call are real. The episodes are made
beforehand, and the ranks compute nothing.
"""

import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from transformers import AutoConfig
from workloads import QWEN3_0_6B

import rlcore
from rlcore.batches import Row
from rlcore.contracts import EngineLayout, Extent
from rlcore.model.flops import Flops
from rlcore.testing import tiny_model

RANKS, PROMPTS, SAMPLES, PROMPT_LENGTH, LONGEST, STEPS = 512, 1024, 8, 256, 32768, 5
FLOPS = Flops.of(AutoConfig.for_model(**QWEN3_0_6B))
shares: dict[int, list[list[Row]]] = {}
starts: list[float] = []


class Enough(Exception):
    """Ends the run before it would ask the ranks for a model."""


@dataclass
class Episodes:
    def prepare(self, *args: Any) -> Extent:
        draw, self.groups = np.random.default_rng(0), []
        for _ in range(PROMPTS):
            prompt, episodes = rlcore.Prompt(draw.integers(2, 258, PROMPT_LENGTH, np.int32)), []
            for length in draw.lognormal(np.log(4096), 0.8, SAMPLES).clip(PROMPT_LENGTH + 1, LONGEST).astype(int):
                ids, trajectory = draw.integers(2, 258, length - PROMPT_LENGTH), rlcore.Trajectory(prompt.token_ids)
                trajectory.add_generation(rlcore.Generation(ids, -ids / 100, ids * 0, "stop"))
                episodes.append(rlcore.Episode([trajectory], score=rlcore.Score(draw.random())))
            self.groups.append(rlcore.Group(prompt, episodes))
        return Extent(STEPS + 1, PROMPTS, PROMPTS)

    async def next_batch(self, step: int) -> list[rlcore.Group]:
        starts.append(time.perf_counter())
        if step > STEPS:
            raise Enough
        return self.groups

    async def start(self, *args: Any, **kwargs: Any) -> None:
        pass

    publish = validate = close = start


@dataclass
class SimulatedRanks:
    size = RANKS

    async def start(self, *args: Any) -> dict[str, Any]:
        return {"policy": self}

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        pickle.dumps((function, args), protocol=5)  # copies every token once, as Ray's object store does
        inner = args[1] if function.__name__ == "_with_engine" else function
        if inner.__name__ == "_forward_backward":
            shares[rank] = args[2]
            return [{"loss": 0.0} for _ in args[2]]
        return EngineLayout(LONGEST, True, RANKS, rank) if inner.__name__ == "_start" else 1.0

    hold = call

    async def close(self) -> None:
        pass


def work(micro_batch: list[Row]) -> float:
    own = sum(FLOPS.of_tokens(row.prefix, len(row.ids)) + FLOPS.head * row.count for row in micro_batch)
    return own + len({row.group for row in micro_batch}) * FLOPS.of_tokens(0, PROMPT_LENGTH)


with tempfile.TemporaryDirectory() as scratch:
    model = tiny_model(Path(scratch, "model"))
    AutoConfig.for_model(**QWEN3_0_6B).save_pretrained(model)
    settings = {"model.path": model, "model.dtype": "float32", "source": Episodes, "launcher": SimulatedRanks}
    with suppress(Enough):
        rlcore.run("grpo", settings | {"trainer.output_dir": Path(scratch, "run"), "trainer.logger": []})

loads = np.array([sum(map(work, share)) for share in shares.values()])
tokens = sum(len(row.ids) for share in shares.values() for micro_batch in share for row in micro_batch)
print(f"{tokens / 1e6:.1f}M tokens in {len(shares[0])} micro-batches a rank")
print(f"controller: {median(np.diff(starts)):.2f} s a step")
print(f"busiest rank: {loads.max() / loads.mean() - 1:.2%} above the mean")
