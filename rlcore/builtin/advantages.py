"""The default advantage estimators for RL and for supervised training."""

from dataclasses import dataclass

import torch

from rlcore.config import Positive
from rlcore.contracts import AdvantageCapability, Need
from rlcore.objective import Scored


@dataclass
class Grpo:
    """The advantage is (reward - group's mean) / (group's standard deviation + eps), with Bessel's correction.

    Shao et al., 2024, "DeepSeekMath". An episode that is alone in its group gets 0.
    """

    eps: Positive = 1e-6  # This is added to the standard deviation, to avoid dividing by zero.

    needs = frozenset({Need.GROUPS})

    def __call__(self, scored: Scored) -> torch.Tensor:
        """Return each episode's reward, standardised within its group."""
        return (scored.centred(scored.rewards) / (scored.group_std(scored.rewards) + self.eps)).float()


@dataclass
class Constant:
    """Every episode gets an advantage of 1, as in supervised training."""

    supports = frozenset({AdvantageCapability.NO_REWARDS})

    def __call__(self, scored: Scored) -> torch.Tensor:
        """Return a 1 for each episode, whatever its reward."""
        return torch.ones_like(scored.rewards)
