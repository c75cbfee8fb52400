"""Defines the losses that keep entropy up by restraining tokens with a large (log p - mean) (A - mean).

Cui et al., 2025, "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models".
The means and the choice of tokens are per micro-batch, so only these losses depend on how a batch is split.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore import Tokens
from rlcore.config import Fraction, NonNegative
from rlcore.contracts import Need
from rlcore.objective import clipped_surrogate


@dataclass
class ClipCov:
    """PPO's clipped loss, set to 0 for a random share of the unclipped tokens with a covariance in bounds."""

    share: Fraction = 2e-4  # This fraction of a micro-batch's tokens gets no gradient.
    bounds: tuple[float, float] = (1.0, 5.0)  # Only tokens with a covariance in this range can be chosen.
    clip_low: Fraction = 0.2  # The ratio is clipped below 1 - clip_low.
    clip_high: NonNegative = 0.2  # The ratio is clipped above 1 + clip_high.

    needs = frozenset({Need.FIXED_SPLIT})

    def __post_init__(self) -> None:
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("bounds must be [low, high], with low below high.")

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return each token's loss, and log the fraction of tokens that lose their gradient."""
        ratio = tokens.ratio
        covariance = _covariance(tokens)
        low, high = self.bounds
        losses = clipped_surrogate(tokens, ratio, self.clip_low, self.clip_high)
        is_eligible = (low < covariance) & (covariance < high) & (losses == -tokens.advantages * ratio)
        # Ranks that share a micro-batch must choose the same tokens, so the worker's own generator would not do.
        generator = torch.Generator(ratio.device).manual_seed(len(ratio))
        draws = torch.rand(len(ratio), generator=generator, device=ratio.device)
        is_chosen = _largest(draws + is_eligible, self.share) & is_eligible
        tokens.log("restrained_fraction", is_chosen)
        return losses * ~is_chosen


@dataclass
class KlCov:
    """The loss is -r A, plus coef |log r| for the tokens with the largest covariance."""

    share: Fraction = 2e-4  # This fraction of a micro-batch's tokens gets the KL penalty.
    coef: NonNegative = 1.0  # This is the weight of that penalty.

    needs = frozenset({Need.FIXED_SPLIT})

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return each token's loss, and log the fraction of tokens that get the penalty."""
        is_chosen = _largest(_covariance(tokens), self.share)
        tokens.log("restrained_fraction", is_chosen)
        return -tokens.advantages * tokens.ratio + self.coef * is_chosen * (tokens.logprobs - tokens.old_logprobs).abs()


def _covariance(tokens: Tokens) -> Tensor:
    logprobs = tokens.logprobs.detach()
    return (logprobs - logprobs.mean()) * (tokens.advantages - tokens.advantages.mean())


def _largest(values: Tensor, share: float) -> Tensor:
    """Return a mask of the largest `share` of the values. It selects at least one unless `share` is 0."""
    count = max(int(share * len(values)), int(share > 0))
    return torch.zeros_like(values, dtype=torch.bool).index_fill(0, values.topk(count).indices, True)
