"""Holds an optimiser's state, sharded as the fp32 master weights are, and steps on this rank's shards."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from rlcore.config import OptimConfig
from rlcore.contracts import Optimizer, Shard, Weight
from rlcore.optimizers import clip_by_norm
from rlcore.runtime import own_cpu_threads
from rlcore_fsdp.sharded_weights import sharded_like


class OptimizerState:
    """Allocates the state at once, so that free memory is known from the start and a checkpoint can load into it."""

    def __init__(
        self,
        optimizer: Optimizer,
        masters: Mapping[str, Tensor],
        config: OptimConfig,
        device: torch.device,
        offload: bool,
    ) -> None:
        self._optimizer = optimizer
        self._masters = masters
        self._config = config
        self._device = device
        self._offload = offload
        self._weights = {name: Weight(name, tuple(master.shape)) for name, master in masters.items()}
        self._states = {
            name: {key: self._zeros(masters[name], *form) for key, form in optimizer.state_of(weight).items()}
            for name, weight in self._weights.items()
        }

    def state(self) -> dict[str, Tensor]:
        """Return every tensor of the state, named `parameter/key`."""
        return {f"{name}/{key}": tensor for name, state in self._states.items() for key, tensor in state.items()}

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], lr: float, all_reduce_sum: Callable[[Tensor], Tensor]) -> float:
        """Return the norm of the gradient, whose local shards are given. Apply it only if that is finite."""
        shards = list(gradients.values())
        with own_cpu_threads(self._device, is_needed=shards[0].is_cpu):
            norm = clip_by_norm(shards, shards, self._config.clip_grad, all_reduce_sum)
            if math.isfinite(norm):
                # An offloaded state visits the device a tensor at a time.
                for names in [[name] for name in gradients] if self._offload else [list(gradients)]:
                    self._update({name: gradients[name] for name in names}, lr)
        return norm

    def _update(self, gradients: dict[str, Tensor], lr: float) -> None:
        shards = []
        for name, gradient in gradients.items():
            master = self._masters[name]
            state = {key: _local(t).to(gradient.device, non_blocking=True) for key, t in self._states[name].items()}
            on_whole = functools.partial(self._on_whole, master)
            shards.append(Shard(self._weights[name], _local(master), gradient, state, on_whole))
        self._optimizer.update(shards, self._config, lr)
        for shard in shards:
            for key, stored in self._states[shard.weight.name].items():
                if stored.device != shard.state[key].device:
                    _local(stored).copy_(shard.state[key])

    def _on_whole(self, master: Any, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        if not isinstance(master, DTensor):
            return function(rows)
        gathered: Any = sharded_like(master, rows.to(self._device))
        whole = function(gathered.full_tensor())
        own = distribute_tensor(whole, master.device_mesh, master.placements, src_data_rank=None)
        return own.to_local().to(rows.device)

    def _zeros(self, master: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        rows = _local(master)
        if not shape:
            return torch.zeros((), dtype=dtype, device=rows.device)
        place: dict[str, Any] = {"pin_memory": True} if self._offload and not rows.is_cpu else {"device": rows.device}
        zeros = torch.zeros((len(rows), *shape[1:]), dtype=dtype, **place)
        return sharded_like(master, zeros) if isinstance(master, DTensor) else zeros


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
