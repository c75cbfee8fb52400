"""The contract of an optimiser, which updates the shards of the weights that an engine hands it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rlcore.config import OptimConfig


@dataclass(frozen=True)
class Weight:
    """A trained tensor as a whole, however it is sharded."""

    name: str  # Its name in the engine's memory.
    shape: tuple[int, ...]

    @property
    def decays(self) -> bool:
        """Whether weight decay applies to it, which it does not to norms and biases."""
        return len(self.shape) >= 2

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether it is a layer's matrix or a stack of experts' matrices, and no embedding, convolution or bias."""
        is_in_layer = any(part.isdigit() for part in self.name.split("."))
        is_matrix = len(self.shape) in (2, 3) and min(self.shape[-2:]) > 1
        return is_in_layer and is_matrix and not any(word in self.name for word in ("embed", "conv", "bias"))


@dataclass(frozen=True)
class Shard:
    """Some rows of a weight, which may be none, with the same rows of its gradient and of its optimiser state."""

    weight: Weight
    master: Tensor  # The fp32 values, to be updated in place.
    gradient: Tensor  # It is already clipped.
    state: dict[str, Tensor]  # To be updated in place.
    # Gathers a tensor that has these rows, applies a function to the whole, and returns these rows of the result.
    on_whole: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] = lambda function, rows: function(rows)


class Optimizer(Protocol):
    """An optimiser keeps nothing itself. The engine holds its state, and shards, offloads and saves that."""

    def state_of(self, weight: Weight) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype of each tensor of a weight's state, all of which start as zeros.

        Each is a scalar, or has as many rows as the weight, so that a checkpoint loads in any layout.
        """

    def update(self, shards: Sequence[Shard], settings: OptimConfig, lr: float) -> None:
        """Make one step. Every worker gets the same weights in the same order, in one call or in several."""
