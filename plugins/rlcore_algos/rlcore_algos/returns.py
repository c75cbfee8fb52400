"""Advantages from the rewards still to come at each token. A tool's tokens are no steps, and so cost no discount."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore import Scored
from rlcore.config import Fraction
from rlcore.contracts import Need


@dataclass
class Gae:
    """A_t = sum_k (gamma lam)^k (r_(t+k) + gamma V_(t+k+1) - V_(t+k)), whitened. The critic learns A_t + V_t.

    Schulman et al., 2015, "High-Dimensional Continuous Control Using Generalized Advantage Estimation".
    """

    gamma: Fraction = 1.0  # the discount
    lam: Fraction = 1.0  # GAE's lambda

    needs = frozenset({Need.VALUES})

    def __call__(self, scored: Scored) -> dict[str, Tensor]:
        values, episode = scored.tokens["values"].double(), scored.episode
        errors = scored.token_rewards - values
        errors[:-1] += self.gamma * values[1:] * (episode[1:] == episode[:-1])
        advantages = discounted(errors, episode, self.gamma * self.lam)
        return {"advantages": whitened(advantages), "returns": (advantages + values).float()}


@dataclass
class ReinforcePlusPlus:
    """sum_k gamma^k r_(t+k), whitened.

    Hu et al., 2025, "REINFORCE++".
    """

    gamma: Fraction = 1.0  # the discount

    def __call__(self, scored: Scored) -> dict[str, Tensor]:
        return {"advantages": whitened(discounted(scored.token_rewards, scored.episode, self.gamma))}


@dataclass
class Remax:
    """sum_k r_(t+k) - the greedy episode's reward. Where that episode has failed, the group gets 0.

    Li et al., 2023, "ReMax".
    """

    needs = frozenset({Need.GREEDY})

    def __call__(self, scored: Scored) -> dict[str, Tensor]:
        greedy = [group.greedy and group.greedy.score.reward for group in scored.groups]
        baselines = torch.tensor([math.nan if reward is None else reward for reward in greedy])
        returns = discounted(scored.token_rewards, scored.episode, 1.0)
        return {"advantages": (returns - baselines[scored.group[scored.episode]]).nan_to_num().float()}


def discounted(values: Tensor, episode: Tensor, factor: float) -> Tensor:
    """sum_k factor^k values_(t+k), within each episode. Every pass doubles how far the sums reach."""
    sums, reach = values.to(torch.float64, copy=True), 1
    while (is_within := episode[reach:] == episode[:-reach]).any():
        sums[:-reach] += factor**reach * sums[reach:] * is_within
        reach *= 2
    return sums


def whitened(values: Tensor) -> Tensor:
    """With mean 0 and variance 1 over the batch's tokens."""
    centred = values - values.mean()
    return (centred / (centred.square().sum() / max(len(values) - 1, 1) + 1e-8).sqrt()).float()
