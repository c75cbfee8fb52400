"""Clips a sharded gradient, and counts an optimiser's memory."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from rlcore.contracts import Optimizer, Weight


def clip_by_norm(
    gradients: Sequence[Tensor], counted: Sequence[Tensor], limit: float, all_reduce_sum: Callable[[Tensor], Tensor]
) -> float:
    """Return the whole gradient's norm, and scale this worker's shards down to `limit` if that is finite and above it.

    `counted` are the shards that no other worker counts, and must not be empty. A limit of 0 does not clip.
    """
    norms = torch.stack(torch._foreach_norm(list(counted), 2, torch.float64 if counted[0].is_cpu else None))
    norm = all_reduce_sum(norms.square().sum()).sqrt().item()
    if gradients and 0 < limit < norm < math.inf:
        torch._foreach_mul_(list(gradients), limit / norm)
    return norm


def state_bytes(optimizer: Optimizer, weights: Iterable[Weight]) -> int:
    """Return the bytes of the optimiser's state for these weights, over all their shards."""
    tensors = (each for weight in weights for each in optimizer.state_of(weight).values())
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
