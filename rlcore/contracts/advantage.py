"""The contract of an advantage estimator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from rlcore.contracts.capability import Capability

if TYPE_CHECKING:
    import torch

    from rlcore.objective import Scored


class Advantage(Protocol):
    """An advantage estimator sees a whole batch on the controller."""

    def __call__(self, scored: Scored) -> torch.Tensor | dict[str, torch.Tensor]:
        """Return one value for each episode, or a dict of tensors with one value for each trained token.

        The dict holds "advantages". Its other tensors reach the loss as `tokens.extras`.
        """


class AdvantageCapability(Capability):
    """What an advantage estimator may declare."""

    NO_REWARDS = "no_rewards", "Its result does not depend on the rewards."
