"""Runs AdamW on this rank's shards of the fp32 master weights."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from rlcore.config import OptimConfig
from rlcore.runtime import own_cpu_threads

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Wraps fused AdamW with gradient clipping and optional CPU offloading. Only matrices get weight decay."""

    def __init__(self, masters: Mapping[str, Tensor], config: OptimConfig, device: torch.device, offload: bool) -> None:
        self._masters = masters
        self._config = config
        self._device = device
        self._offload = offload
        # Allocate the moments now, so that free memory is known from the start and a checkpoint can load into them.
        self._states = {
            name: {"step": torch.zeros((), device=master.device), **{key: self._zeros_like(master) for key in _MOMENTS}}
            for name, master in masters.items()
        }

    def state(self) -> dict[str, Tensor]:
        """Return each parameter's step count and moments, named `parameter/key`."""
        return {f"{name}/{key}": tensor for name, state in self._states.items() for key, tensor in state.items()}

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], lr: float, all_reduce_sum: Callable[[Tensor], Tensor]) -> float:
        """Return the norm of the gradient, whose local shards are given. Apply it only if that is finite."""
        shards = list(gradients.values())
        with own_cpu_threads(self._device, is_needed=shards[0].is_cpu):
            squares = torch.stack(torch._foreach_norm(shards, 2, torch.float64 if shards[0].is_cpu else None)).square()
            norm = all_reduce_sum(squares.sum()).sqrt().item()
            if not math.isfinite(norm):
                return norm
            if 0 < self._config.clip_grad < norm:
                torch._foreach_mul_(shards, self._config.clip_grad / norm)
            for names in self._groups(gradients):
                self._update(names, gradients, lr)
        return norm

    def _groups(self, gradients: dict[str, Tensor]) -> list[list[str]]:
        """Offloaded moments visit the device a tensor at a time. Otherwise there is a group for each weight decay."""
        if self._offload:
            return [[name] for name in gradients]
        matrices = [name for name in gradients if self._masters[name].ndim >= 2]
        others = [name for name in gradients if self._masters[name].ndim < 2]
        return [names for names in (matrices, others) if names]

    def _update(self, names: list[str], gradients: dict[str, Tensor], lr: float) -> None:
        config = self._config
        masters = [_local(self._masters[name]) for name in names]
        stored = [_local(self._states[name][key]) for key in _MOMENTS for name in names]
        moments = [moment.to(masters[0].device, non_blocking=True) for moment in stored]
        adamw(
            masters,
            [gradients[name] for name in names],
            moments[: len(names)],
            moments[len(names) :],
            [],
            [self._states[name]["step"] for name in names],
            fused=True,
            amsgrad=False,
            beta1=config.betas[0],
            beta2=config.betas[1],
            lr=lr,
            weight_decay=config.weight_decay if masters[0].ndim >= 2 else 0.0,
            eps=config.eps,
            maximize=False,
        )
        for home, moment in zip(stored, moments, strict=True):
            if moment is not home:
                home.copy_(moment)

    def _zeros_like(self, master: Tensor) -> Tensor:
        shard = _local(master)
        if self._offload and not shard.is_cpu:
            zeros = torch.zeros(shard.shape, pin_memory=True)
        else:
            zeros = torch.zeros_like(shard)
        return DTensor(zeros, master._spec, requires_grad=False) if isinstance(master, DTensor) else zeros


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
