"""The distributed optimiser runs AdamW on fp32 master copies of this rank's shards."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.config import OptimConfig
from rlcore.contracts import Shard, Weight
from rlcore.optimizers import AdamW, clip_by_norm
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
        gradients = [piece.gradient for _, piece in self._own]
        norm = clip_by_norm(gradients, counted, self._config.clip_grad, _all_reduce_sum)
        if math.isfinite(norm):
            self._update([(Weight(placed.name, tuple(placed.tensor.shape)), piece) for placed, piece in self._own], lr)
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

    def _update(self, pieces: Sequence[tuple[Weight, _Piece]], lr: float) -> None:
        if self._staging is None:
            self._adamw(pieces, lr)
            return
        with own_cpu_threads(self._device):
            for weight, piece in pieces:
                for part in map(_Piece, *(tensor.split(_STAGED) for tensor in piece)):
                    gradient = self._staging[: len(part.gradient)].copy_(part.gradient)
                    self._adamw([(weight, part._replace(gradient=gradient))], lr)

    def _adamw(self, pieces: Sequence[tuple[Weight, _Piece]], lr: float) -> None:
        """AdamW treats each element alone, so it takes flat runs of elements as well as rows."""
        if not pieces:
            return
        # It needs a step count for each tensor, and advances that.
        counts = torch.full((len(pieces),), self.steps.item(), device=pieces[0][1].master.device)
        shards = [
            Shard(weight, p.master, p.gradient, {"step": count, "exp_avg": p.exp_avg, "exp_avg_sq": p.exp_avg_sq})
            for (weight, p), count in zip(pieces, counts.unbind(), strict=True)
        ]
        AdamW().update(shards, self._config, lr)


def _all_reduce_sum(value: Tensor) -> Tensor:
    dist.all_reduce(total := value.double())
    return total
