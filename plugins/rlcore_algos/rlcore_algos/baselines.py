"""Advantages that compare an episode with the others of its prompt. One that is alone in its group has no baseline,
and its difference from one counts as 0.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore import Scored, UsageError
from rlcore.config import Positive
from rlcore.contracts import Need
from rlcore_algos.returns import whitened


class _Grouped:
    needs = frozenset({Need.GROUPS})


@dataclass
class DrGrpo(_Grouped):
    """reward - group's mean.

    Liu et al., 2025, "Understanding R1-Zero-Like Training: A Critical Perspective".
    """

    def __call__(self, scored: Scored) -> Tensor:
        return scored.centred(scored.rewards).float()


@dataclass
class Rloo(_Grouped):
    """reward - mean of the group's other rewards.

    Ahmadian et al., 2024, "Back to Basics".
    """

    def __call__(self, scored: Scored) -> Tensor:
        size = scored.group_sum(torch.ones_like(scored.rewards))
        return (scored.centred(scored.rewards) * size / (size - 1).clamp(min=1)).float()


@dataclass
class ReinforcePlusPlusBaseline(_Grouped):
    """reward - group's mean, whitened.

    Hu et al., 2025, "REINFORCE++".
    """

    def __call__(self, scored: Scored) -> dict[str, Tensor]:
        return {"advantages": whitened(scored.centred(scored.rewards)[scored.episode])}


@dataclass
class Opo(_Grouped):
    """reward - sum(length reward) / sum(length), over the group.

    Hao et al., 2025, "On-Policy RL with Optimal Reward Baseline".
    """

    def __call__(self, scored: Scored) -> Tensor:
        lengths = scored.episode.bincount(minlength=len(scored.rewards)).double()
        return (scored.rewards - scored.group_sum(lengths * scored.rewards) / scored.group_sum(lengths)).float()


@dataclass
class Gpg(_Grouped):
    """(reward - group's mean) B / (B - M), where M of the batch's B episodes are in groups of equal rewards.

    Chu et al., 2025, "GPG: A Simple and Strong Reinforcement Learning Baseline for Model Reasoning".
    """

    def __call__(self, scored: Scored) -> Tensor:
        varies = scored.group_std(scored.rewards) > 0
        return (scored.centred(scored.rewards) * len(varies) / varies.sum().clamp(min=1)).float()


@dataclass
class PassAtK(_Grouped):
    """(group's best reward - its best without this episode) / (group's standard deviation + eps). k is rollout.n.

    Tang et al., 2025, "Optimizing Language Models for Inference Time Objectives using Reinforcement Learning".
    """

    normalize: bool = True  # false leaves out the division
    eps: Positive = 1e-6  # added to the divisor

    def __call__(self, scored: Scored) -> Tensor:
        groups = scored.rewards.split(scored.group.bincount().tolist())
        second_best = torch.stack([rewards.sort().values[-2:][0] for rewards in groups])
        gains = (scored.rewards - second_best[scored.group]).clamp(min=0)
        return (gains / (scored.group_std(scored.rewards) + self.eps)).float() if self.normalize else gains


@dataclass
class Gdpo(_Grouped):
    """sum_k weight_k (part_k - group's mean of it) / (group's standard deviation of it + eps), whitened.

    Liu et al., 2026, "GDPO". A KL term in the reward is centred and added, since dividing it would undo kl_coef.
    """

    parts: list[str]  # of the reward, as they are logged
    weights: list[float] | None = None  # one for each part; all 1 if unset
    eps: Positive = 1e-6  # added to the divisor

    def __post_init__(self) -> None:
        if not self.parts or len(self.weights or self.parts) != len(self.parts):
            raise ValueError("parts must name one or more of the reward's parts, and weights give a number for each.")

    def __call__(self, scored: Scored) -> dict[str, Tensor]:
        scores = [episode.score for group in scored.groups for episode in group.episodes]
        total = scored.centred(scored.rewards - torch.tensor([score.reward for score in scores]))
        for name, weight in zip(self.parts, self.weights or [1.0] * len(self.parts), strict=True):
            part = torch.tensor([score.parts.get(name, math.nan) for score in scores])
            if part.isnan().all() and scored.groups[0].step <= 1:  # a later batch may lack it by chance
                known = ", ".join(sorted({name for score in scores for name in score.parts}))
                raise UsageError(f"advantage.parts: the first batch's rewards have no part {name}. They have: {known}.")
            total += weight * scored.centred(part) / (scored.group_std(part) + self.eps)
        return {"advantages": whitened(total[scored.episode])}
