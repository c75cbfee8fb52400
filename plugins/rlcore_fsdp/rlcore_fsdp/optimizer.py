"""Runs AdamW on fp32 master weights, whole or sharded."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlcore.config import OptimConfig

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Wraps fused AdamW with gradient clipping and optional CPU offloading. Only matrices get weight decay."""

    def __init__(self, masters: Mapping[str, Tensor], config: OptimConfig, offload: bool) -> None:
        self._masters = masters
        self._config = config
        self._offload = offload
        groups = [
            {
                "params": [master for master in masters.values() if master.ndim >= 2],
                "weight_decay": config.weight_decay,
            },
            {"params": [master for master in masters.values() if master.ndim < 2], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        # Allocate the moments now, so that free memory is known from the start and a checkpoint can load into them.
        for master in masters.values():
            moments = {name: torch.zeros_like(master.detach()) for name in _MOMENTS}
            moments = {name: moment.cpu() if offload else moment for name, moment in moments.items()}
            self._adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def state(self) -> dict[str, Tensor]:
        """Return each parameter's step count and moments, named `parameter/key`."""
        return {
            f"{name}/{key}": t for name, master in self._masters.items() for key, t in self._adam.state[master].items()
        }

    def step(self, lr: float, all_reduce_sum: Callable[[Tensor], Tensor]) -> float:
        """Return the gradient's norm, and apply the gradient only if that is finite."""
        gradients = [master.grad for master in self._masters.values() if master.grad is not None]
        shards = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
        squares = torch.stack(torch._foreach_norm(shards, 2, torch.float64 if shards[0].is_cpu else None)).square()
        norm = all_reduce_sum(squares.sum()).sqrt().item()
        if math.isfinite(norm):
            if 0 < self._config.clip_grad < norm:
                torch._foreach_mul_(shards, self._config.clip_grad / norm)
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._move_moments(to_host=False)
            self._adam.step()
            self._move_moments(to_host=True)
        self._adam.zero_grad()
        return norm

    def _move_moments(self, to_host: bool) -> None:
        if not self._offload:
            return
        for master, state in self._adam.state.items():
            state.update({name: state[name].to("cpu" if to_host else master.device) for name in _MOMENTS})
