"""Sequence parallelism: a rank has a slice of the row, and in attention all of it for a slice of the heads.

Jacobs et al., 2023, "DeepSpeed Ulysses".
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore_fsdp.attention import Attention


@dataclass
class Ulysses:
    group: Any
    size: int
    rank: int

    @classmethod
    def among_neighbours(cls, size: int) -> "Ulysses":
        return cls(dist.new_subgroups(size)[0], size, dist.get_rank() % size)

    def attention(self, inner: Attention) -> Attention:
        def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            copies = math.lcm(keys.shape[1], self.size) // keys.shape[1]  # so that each rank gets whole key heads
            keys, values = (x.repeat_interleave(copies, 1) for x in (keys, values))
            q, k, v = (self._exchange(x) for x in (queries, keys, values))
            return self._exchange(inner(q, k, v, scale))

        return attend

    def joined(self, own: Tensor, places: Tensor, count: int) -> Tensor:
        """Every rank's values, in their places. Each rank then takes the same loss, and the gradient of its own."""
        spread = own.new_zeros(count).index_copy(0, places, own)
        dist.all_reduce(total := spread.detach().clone(), group=self.group)
        return spread + (total - spread.detach())

    def summed(self, own: Tensor) -> Tensor:
        """Over the ranks, each of which goes on to use it for its own slice."""
        return _AllReduce.apply(own, self.group)

    def gathered(self, own: Tensor) -> Tensor:
        """The whole row, from each rank's slice."""
        dist.all_gather(slices := [torch.empty_like(own) for _ in range(self.size)], own, group=self.group)
        return torch.cat(slices)

    def _exchange(self, x: Tensor) -> Tensor:
        """From [1, a, b, size] to [1, a / ranks, b * ranks, size]."""
        received = _AllToAll.apply(x[0].unflatten(0, (self.size, -1)), self.group)
        return received.transpose(0, 1).flatten(1, 2)[None]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
