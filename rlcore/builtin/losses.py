"""The two losses that RL and supervised training start from."""

from dataclasses import dataclass

import torch

from rlcore.config import Fraction, NonNegative
from rlcore.objective import Tokens


@dataclass
class Clipped:
    """-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A), with r the ratio of new to old probability.

    Schulman et al., 2017, "Proximal Policy Optimization Algorithms".
    """

    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        ratio = (tokens.logprobs - tokens.old_logprobs).clamp(max=20).exp()
        plain = -tokens.advantages * ratio
        clipped = -tokens.advantages * ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        tokens.log("clip_fraction", clipped > plain)
        return torch.where(clipped > plain, clipped, plain)


@dataclass
class CrossEntropy:
    """-log p, whatever the advantage."""

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        return -tokens.logprobs
