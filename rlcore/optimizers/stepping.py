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
    norms = [_norm_on_cpu(each) for each in counted] if counted[0].is_cpu else torch._foreach_norm(list(counted))
    norm = all_reduce_sum(torch.stack(norms).square().sum()).sqrt().item()
    if gradients and 0 < limit < norm < math.inf:
        torch._foreach_mul_(list(gradients), limit / norm)
    return norm


def _norm_on_cpu(tensor: Tensor) -> Tensor:
    """Return the norm in fp64, since a CPU's long fp32 sums are inexact.

    An fp64 copy of a whole matrix is slow, so its rows' norms are first taken in fp32.
    """
    if tensor.ndim > 1 and tensor.dtype == torch.float32:
        tensor = torch.linalg.vector_norm(tensor, dim=-1)
    return torch.linalg.vector_norm(tensor, dtype=torch.float64)


def state_bytes(optimizer: Optimizer, weights: Iterable[Weight]) -> int:
    """Return the bytes of the optimiser's state for these weights, over all their shards."""
    tensors = (each for weight in weights for each in optimizer.state_of(weight).values())
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
