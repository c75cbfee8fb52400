"""Components and rewards that runs in other processes load from this file."""

import json
import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from rlcore.builtin.advantages import Grpo
from rlcore.builtin.losses import Clipped
from rlcore_fsdp.engine import FsdpEngine


@dataclass
class Spy(FsdpEngine):
    """Writes the first gradient, before clipping, and where each rank runs."""

    report: str = ""

    def step(self, lr):
        gradients = {name: t.clone().contiguous() for bucket in self.gradients(2**16) for name, t in bucket.items()}
        rank, report = dist.get_rank() if dist.is_initialized() else 0, Path(self.report)
        if not (note := report.with_suffix(f".{rank}.json")).exists():
            shards = [getattr(t, "_local_tensor", t) for t in self.state().model.values()]
            facts = {"elements": sum(shard.numel() for shard in shards)}
            if (ray := sys.modules.get("ray")) and ray.is_initialized():
                facts["node"] = ray.get_runtime_context().get_node_id()
            note.write_text(json.dumps(facts | {"environment": os.environ.get("SET_AFTER_THE_CLUSTER_STARTED")}))
            if rank == 0:
                save_file(gradients, report)
        return super().step(lr)


@dataclass
class FailsOnRankOne(Clipped):
    def __call__(self, tokens):
        if dist.get_rank() == 1:
            raise ArithmeticError("only here")
        return super().__call__(tokens)


@dataclass
class Noisy(Clipped):
    """Draws from the workers' generator."""

    def __call__(self, tokens):
        return super().__call__(tokens) * (1 + torch.rand_like(tokens.logprobs))


@dataclass
class Annealed(Grpo):
    """Has a state of its own, and draws from the controller's generators."""

    def __post_init__(self):
        self.scale = 1.0

    def __call__(self, scored):
        self.scale *= 0.5 + random.random() + np.random.rand()
        return super().__call__(scored) * self.scale

    def state(self):
        return self.scale

    def restore(self, state):
        self.scale = state
