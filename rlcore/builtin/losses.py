"""The two losses that RL and supervised training start from."""

from dataclasses import dataclass

import torch

from rlcore.config import Fraction, NonNegative
from rlcore.objective import Tokens, clipped_surrogate


@dataclass
class Clipped:
    """-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A), with r the ratio of new to old probability.

    Schulman et al., 2017, "Proximal Policy Optimization Algorithms".
    """

    clip_low: Fraction = 0.2  # how far the ratio may fall
    clip_high: NonNegative = 0.2  # how far it may rise

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        return clipped_surrogate(tokens, tokens.ratio, self.clip_low, self.clip_high)


@dataclass
class CrossEntropy:
    """-log p, whatever the advantage."""

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        return -tokens.logprobs
