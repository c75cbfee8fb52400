"""The advantages that RL and supervised training start from."""

from dataclasses import dataclass

import torch

from rlcore.config import Positive
from rlcore.contracts import AdvantageCapability, Need
from rlcore.objective import Scored


@dataclass
class Grpo:
    """(reward - group's mean) / (group's standard deviation + eps), with Bessel's correction.

    Shao et al., 2024, "DeepSeekMath". An episode that is alone in its group gets 0.
    """

    eps: Positive = 1e-6  # added to the divisor

    needs = frozenset({Need.GROUPS})

    def __call__(self, scored: Scored) -> torch.Tensor:
        return (scored.centred(scored.rewards) / (scored.group_std(scored.rewards) + self.eps)).float()


@dataclass
class Constant:
    """1 for every episode, as in supervised training."""

    supports = frozenset({AdvantageCapability.NO_REWARDS})

    def __call__(self, scored: Scored) -> torch.Tensor:
        return torch.ones_like(scored.rewards)
