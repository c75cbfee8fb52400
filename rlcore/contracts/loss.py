"""The contract of a loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

    from rlcore.objective import Tokens


class Loss(Protocol):
    """A loss runs on the workers, as a copy, so it cannot keep what it learns there."""

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        """Return one value for each trained token. The core aggregates them."""
