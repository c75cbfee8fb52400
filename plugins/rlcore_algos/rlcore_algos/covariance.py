"""Losses that keep the entropy up by restraining the tokens whose (log p - mean) (A - mean) is large.

Cui et al., 2025, "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models". The means and the
choice of tokens are a micro-batch's own, so these gradients, unlike all others, depend on the split.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore import Tokens
from rlcore.config import Fraction, NonNegative
from rlcore.objective import clipped_surrogate


@dataclass
class ClipCov:
    """The clipped loss, but 0 for a random share of tokens, among the unclipped whose covariance is within bounds."""

    share: Fraction = 2e-4  # of a micro-batch's tokens
    bounds: tuple[float, float] = (1.0, 5.0)  # of the covariances to choose among
    clip_low: Fraction = 0.2  # how far the ratio may fall
    clip_high: NonNegative = 0.2  # how far it may rise

    def __post_init__(self) -> None:
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("bounds must be [low, high], with low below high.")

    def __call__(self, tokens: Tokens) -> Tensor:
        ratio, covariance, (low, high) = tokens.ratio, _covariance(tokens), self.bounds
        losses = clipped_surrogate(tokens, ratio, self.clip_low, self.clip_high)
        is_eligible = (low < covariance) & (covariance < high) & (losses == -tokens.advantages * ratio)
        # Not the worker's generator: the ranks that share a micro-batch must choose alike.
        lots = torch.rand(
            len(ratio), generator=torch.Generator(ratio.device).manual_seed(len(ratio)), device=ratio.device
        )
        is_chosen = _largest(lots + is_eligible, self.share) & is_eligible
        tokens.log("restrained_fraction", is_chosen)
        return losses * ~is_chosen


@dataclass
class KlCov:
    """-r A, plus coef |log r| for the share of tokens with the largest covariance."""

    share: Fraction = 2e-4  # of a micro-batch's tokens
    coef: NonNegative = 1.0  # of their KL term

    def __call__(self, tokens: Tokens) -> Tensor:
        is_chosen = _largest(_covariance(tokens), self.share)
        tokens.log("restrained_fraction", is_chosen)
        return -tokens.advantages * tokens.ratio + self.coef * is_chosen * (tokens.logprobs - tokens.old_logprobs).abs()


def _covariance(tokens: Tokens) -> Tensor:
    logprobs = tokens.logprobs.detach()
    return (logprobs - logprobs.mean()) * (tokens.advantages - tokens.advantages.mean())


def _largest(values: Tensor, share: float) -> Tensor:
    """A mask of that share of them, and of at least one unless it is 0."""
    count = max(int(share * len(values)), int(share > 0))
    return torch.zeros_like(values, dtype=torch.bool).index_fill(0, values.topk(count).indices, True)
