"""Agents whose episodes take their time, for runs in any process."""

import asyncio
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

import rlcore
from rlcore.builtin.losses import Clipped


@dataclass
class Waits:
    """Three turns with a wait between them, as for a tool."""

    seconds: float = 0.05
    raises: float = 0.0  # the share of episodes that do
    raises_on: str = ""  # the end of the origin of a row that always does

    async def __call__(self, prompt, policy):
        draw, trajectory = random.Random(policy.seed), rlcore.Trajectory(prompt.token_ids)
        for turn in range(3):
            if turn:
                await asyncio.sleep(self.seconds * draw.lognormvariate(0, 1))
                trajectory.add_tokens([40, 41])
            response, reason = await policy.generate(trajectory, policy.sampling.max_new_tokens // 3)
        if draw.random() < self.raises or (self.raises_on and prompt.origin.endswith(self.raises_on)):
            raise KeyError("the agent's own mistake")
        return rlcore.Episode([trajectory], response, reason)


@dataclass
class Outlasts:
    """After the first `quick` episodes, each samples without a break until the weights have changed."""

    quick: int

    async def __call__(self, prompt, policy):
        self.quick, trajectory, is_quick = self.quick - 1, rlcore.Trajectory(prompt.token_ids), self.quick > 0
        while True:
            response, reason = await policy.generate(trajectory, 3 if is_quick else 8)
            if is_quick or len(set(trajectory.versions)) > 1 or policy.spent == policy.sampling.max_new_tokens:
                return rlcore.Episode([trajectory], response, reason)
            trajectory.add_tokens([40])


@dataclass
class Hangs:
    blocks: bool = False

    async def __call__(self, prompt, policy):
        await self.waits_for_a_tool()

    async def waits_for_a_tool(self):
        time.sleep(600) if self.blocks else await asyncio.sleep(600)


@dataclass
class KillsItsWorker(Clipped):
    """Rank 1, once, as soon as the checkpoint `after` exists."""

    after: str = ""

    def __call__(self, tokens):
        mark = Path(self.after).parents[1] / "killed"
        if dist.get_rank() == 1 and Path(self.after, "manifest.json").exists() and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(tokens)


@dataclass
class HangsOnRankOne(Clipped):
    def __call__(self, tokens):
        if dist.get_rank() == 1:
            time.sleep(600)
        return super().__call__(tokens)
