"""Sequence parallelism: a rank has a slice of the row, and in attention or a recurrence all of it for some heads.

Jacobs et al., 2023, "DeepSpeed Ulysses".
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore_fsdp.attention import Attention, Softmax
from rlcore_fsdp.recurrent.mixers import Recurrence


@dataclass
class Ulysses:
    group: Any
    size: int
    rank: int

    @classmethod
    def among_neighbours(cls, size: int) -> "Ulysses":
        return cls(dist.new_subgroups(size)[0], size, dist.get_rank() % size)

    def attention(self, inner: Attention) -> Attention:
        def attend(queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
            q, k, v = (self.exchange(self.divisible(x)) for x in (queries, keys, values))
            if softmax.sinks is not None:
                softmax = softmax._replace(sinks=softmax.sinks.chunk(self.size)[self.rank])
            return self.exchange(inner(q, k, v, softmax))

        return attend

    def divisible(self, heads: Tensor) -> Tensor:
        """Repeats the heads, in dimension 1, until each rank can have whole ones."""
        copies = math.lcm(heads.shape[1], self.size) // heads.shape[1]
        return heads.repeat_interleave(copies, 1) if copies > 1 else heads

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

    def exchange(self, x: Tensor) -> Tensor:
        """From [1, a, b, size] to [1, a / ranks, b * ranks, size]."""
        received = _AllToAll.apply(x[0].unflatten(0, (self.size, -1)), self.group)
        return received.transpose(0, 1).flatten(1, 2)[None]


@dataclass
class SplitRecurrence:
    """Runs a recurrence over the whole row for this rank's heads, or for its channels."""

    inner: Recurrence
    ulysses: Ulysses

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        ranks, rank = self.ulysses.size, self.ulysses.rank
        own = self._own_heads(inputs.unflatten(1, (ranks, -1)))
        out = self.inner.convolve(own[:, 0], weight.chunk(ranks)[rank])
        return self._own_tokens(out[:, None]).flatten(1)

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
        q, k, v = (self._own_heads(self.ulysses.divisible(x)) for x in (queries, keys, values))
        log_decays = self._own_heads(log_decays[..., None])[..., 0]
        if betas is not None:
            betas = self._own_heads(betas[..., None])[..., 0]
        return self._own_tokens(self.inner.scan(q, k, v, log_decays, betas))

    def _own_heads(self, x: Tensor) -> Tensor:
        """From [own tokens, all heads, size] to [all tokens, own heads, size]."""
        return self.ulysses.exchange(x.transpose(0, 1)[None])[0].transpose(0, 1)

    def _own_tokens(self, x: Tensor) -> Tensor:
        return self.ulysses.exchange(x[None])[0]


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
