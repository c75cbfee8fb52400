"""The distributed optimiser runs AdamW on fp32 master copies of this rank's shards."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.config import OptimConfig
from rlcore_megatron.buffers import Buffers
from rlcore_megatron.placement import Box

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Holds master weights and moments for each shard. With `offload`, they stay on the CPU and step there."""

    def __init__(self, buffers: Buffers, config: OptimConfig, device: torch.device, offload: bool) -> None:
        self.buffers = buffers
        self._config = config
        self._device = device
        shards = buffers.shards
        home = "cpu" if offload else device
        self.steps = torch.zeros(())
        # Allocate these now, so that free memory is known from the start and a checkpoint can load into them.
        self.tensors = {
            kind: [torch.zeros(len(s.weight), device=home) for s in shards] for kind in ("master", *MOMENTS)
        }
        self.tensors["gradient"] = [shard.gradient for shard in shards]
        self._own = [
            (shard, master) for shard, master in zip(shards, self.tensors["master"], strict=True) if len(master)
        ]
        groups = [
            {"params": [m for s, m in self._own if s.placed.tensor.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [m for s, m in self._own if s.placed.tensor.ndim < 2], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        self._counters = torch.zeros(len(shards), device=home)  # torch needs a step count for each tensor.
        for index, master in enumerate(self.tensors["master"]):
            moments = {kind: self.tensors[kind][index] for kind in MOMENTS}
            self._adam.state[master] = {"step": self._counters[index], **moments}

    def boxes(self, kind: str, copies: bool) -> Iterator[Box]:
        """Yield this rank's blocks of one kind of tensor. Those that a lower rank repeats come only with `copies`."""
        for shard, flat in zip(self.buffers.shards, self.tensors[kind], strict=True):
            if copies or not shard.placed.is_copy:
                yield from shard.placed.boxes(flat, shard.start)

    def named(self, kind: str) -> dict[str, Tensor]:
        """Return this rank's flat shards of one kind of tensor, by their parameters' names."""
        return {s.placed.name: flat for s, flat in zip(self.buffers.shards, self.tensors[kind], strict=True)}

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Return the gradient's norm, and apply the gradient only if that is finite."""
        self.buffers.reduce()
        counted = [torch.zeros(1, device=self._device), *(s.gradient for s, _ in self._own if not s.placed.is_copy)]
        norms = torch.stack(torch._foreach_norm(counted, 2, torch.float64 if counted[0].is_cpu else None))
        dist.all_reduce(squares := norms.double().square().sum())
        if math.isfinite(norm := squares.sqrt().item()):
            if self._own and 0 < self._config.clip_grad < norm:
                torch._foreach_mul_([shard.gradient for shard, _ in self._own], self._config.clip_grad / norm)
            for group in self._adam.param_groups:
                group["lr"] = lr
            for shard, master in self._own:
                master.grad = shard.gradient.to(master.device)
            self._counters.fill_(self.steps.item())
            self._adam.step()
            self._adam.zero_grad()
            self.steps += 1
            self.masters_changed()
        self.buffers.clear()
        return norm

    @torch.no_grad()
    def masters_changed(self) -> None:
        """Cast the master shards into the model's weights, and all-gather those."""
        if self._own:
            torch._foreach_copy_([shard.weight for shard, _ in self._own], [master for _, master in self._own])
        self.buffers.gather_weights()
