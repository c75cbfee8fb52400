"""The distributed optimiser runs AdamW on fp32 master copies of this rank's shards."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from rlcore.config import OptimConfig
from rlcore.runtime import own_cpu_threads
from rlcore_megatron.buffers import Buffers
from rlcore_megatron.placement import Box

MOMENTS = ("exp_avg", "exp_avg_sq")
_STAGED = 2**25  # An offloaded step moves this many elements at a time.


class _Piece(NamedTuple):
    """A piece is some elements of a parameter, in each of the tensors that a step reads or writes."""

    weight: Tensor
    gradient: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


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
        self.tensors["weight"] = [shard.weight for shard in shards]
        pieces = map(_Piece, *(self.tensors[kind] for kind in _Piece._fields))
        self._own = [(shard.placed, piece) for shard, piece in zip(shards, pieces, strict=True) if len(piece.master)]
        # Only this buffer is pinned. torch rounds pinned memory up to a power of two, which could double the optimiser.
        self._staging: Tensor | None = None
        if offload:
            size = min(max((len(piece.master) for _, piece in self._own), default=1), _STAGED)
            self._staging = torch.empty(size, device="cpu", pin_memory=device.type not in ("cpu", "meta"))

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
        counted = [piece.gradient for placed, piece in self._own if not placed.is_copy]
        counted.append(torch.zeros(1, device=self._device))
        norms = torch.stack(torch._foreach_norm(counted, 2, torch.float64 if counted[0].is_cpu else None))
        dist.all_reduce(squares := norms.double().square().sum())
        if math.isfinite(norm := squares.sqrt().item()):
            if self._own and 0 < self._config.clip_grad < norm:
                torch._foreach_mul_([piece.gradient for _, piece in self._own], self._config.clip_grad / norm)
            self._update([p for placed, p in self._own if placed.tensor.ndim >= 2], lr, self._config.weight_decay)
            self._update([p for placed, p in self._own if placed.tensor.ndim < 2], lr, 0.0)
            self.steps += 1
            self.masters_changed()
        self.buffers.clear()
        return norm

    @torch.no_grad()
    def masters_changed(self) -> None:
        """Cast the master shards into the model's weights, and all-gather those."""
        if self._staging is None and self._own:
            torch._foreach_copy_([piece.weight for _, piece in self._own], [piece.master for _, piece in self._own])
        elif self._staging is not None:
            with own_cpu_threads(self._device):
                for _, piece in self._own:
                    staging = self._staging.view(piece.weight.dtype)
                    for weight, master in zip(piece.weight.split(_STAGED), piece.master.split(_STAGED), strict=True):
                        weight.copy_(staging[: len(master)].copy_(master))
        self.buffers.gather_weights()

    def _update(self, pieces: Sequence[_Piece], lr: float, weight_decay: float) -> None:
        if self._staging is None:
            self._adamw(pieces, lr, weight_decay)
            return
        with own_cpu_threads(self._device):
            for piece in pieces:
                for part in map(_Piece, *(tensor.split(_STAGED) for tensor in piece)):
                    gradient = self._staging[: len(part.gradient)].copy_(part.gradient)
                    self._adamw([part._replace(gradient=gradient)], lr, weight_decay)

    def _adamw(self, pieces: Sequence[_Piece], lr: float, weight_decay: float) -> None:
        if not pieces:
            return
        _, gradients, masters, means, squares = map(list, zip(*pieces, strict=True))
        # torch needs a step count for each tensor, and advances it.
        counts = torch.full((len(pieces),), self.steps.item(), device=masters[0].device)
        adamw(
            masters,
            gradients,
            means,
            squares,
            [],
            list(counts.unbind()),
            fused=True,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self._config.eps,
            maximize=False,
        )
