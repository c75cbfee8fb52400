"""Policy losses. A is the advantage, r the ratio of new to old probability, and sg stops the gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore import Tokens
from rlcore.config import Fraction, NonNegative, Positive
from rlcore.contracts import Need
from rlcore.objective import clipped_surrogate


@dataclass
class PolicyGradient:
    """-A log p.

    Williams, 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning".
    """

    needs = frozenset({Need.FRESH_SAMPLES})

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens.advantages * tokens.logprobs


@dataclass
class DualClip:
    """-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A), and at most -cap A where A is negative.

    Ye et al., 2020, "Mastering Complex Control in MOBA Games with Deep Reinforcement Learning".
    """

    clip_low: Fraction = 0.2  # how far the ratio may fall
    clip_high: NonNegative = 0.2  # how far it may rise
    cap: Positive = 3.0  # of the ratio, where the advantage is negative

    def __post_init__(self) -> None:
        if self.cap <= 1:
            raise ValueError("cap must be above 1, or no negative advantage would have a gradient.")

    def __call__(self, tokens: Tokens) -> Tensor:
        ratio = tokens.ratio
        is_capped = (tokens.advantages < 0) & (ratio > self.cap)
        tokens.log("cap_fraction", is_capped)
        return clipped_surrogate(tokens, ratio.masked_fill(is_capped, self.cap), self.clip_low, self.clip_high)


@dataclass
class Gspo:
    """The clipped loss of s = sg(geometric mean of the sequence's r) p / sg(p), so that A may vary by token.

    Zheng et al., 2025, "Group Sequence Policy Optimization".
    """

    clip_low: Fraction = 3e-4  # how far the ratio may fall
    clip_high: NonNegative = 4e-4  # how far it may rise

    def __call__(self, tokens: Tokens) -> Tensor:
        fixed = tokens.logprobs.detach()
        log_ratio = tokens.sequence_mean(fixed - tokens.old_logprobs) + (tokens.logprobs - fixed)
        return clipped_surrogate(tokens, log_ratio.clamp(max=10).exp(), self.clip_low, self.clip_high)


@dataclass
class Cispo:
    """-sg(clip(r, 1 - clip_low, 1 + clip_high)) A log p, so that a clipped token keeps a gradient.

    MiniMax, 2025, "MiniMax-M1".
    """

    clip_low: Fraction = 1.0  # no lower bound
    clip_high: NonNegative = 0.2  # how far it may rise

    def __call__(self, tokens: Tokens) -> Tensor:
        ratio = tokens.ratio.detach()
        weights = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        tokens.log("clip_fraction", weights != ratio)
        return -weights * tokens.advantages * tokens.logprobs


@dataclass
class GeoMean:
    """-mean(A) exp(mean(l)) over the sequence, with l = min(log r, clip_high) if A > 0, else max(log r, -clip_low).

    Zhao et al., 2025, "Geometric-Mean Policy Optimization".
    """

    clip_low: NonNegative = 0.4  # how far the ratio may fall
    clip_high: NonNegative = 0.4  # how far it may rise

    def __call__(self, tokens: Tokens) -> Tensor:
        plain = tokens.logprobs - tokens.old_logprobs
        clipped = torch.where(tokens.advantages > 0, plain.clamp(max=self.clip_high), plain.clamp(min=-self.clip_low))
        tokens.log("clip_fraction", clipped != plain)
        return -tokens.sequence_mean(tokens.advantages) * tokens.sequence_mean(clipped).clamp(max=20).exp()


@dataclass
class Sapo:
    """-A (4 / tau) sigmoid(tau (r - 1)), with tau by the sign of A: a smooth gate in place of the clip.

    Gao et al., 2025, "Soft Adaptive Policy Optimization".
    """

    tau_positive: Positive = 1.0  # the gate's sharpness for positive advantages
    tau_negative: Positive = 1.05  # and for negative ones

    def __call__(self, tokens: Tokens) -> Tensor:
        tau = torch.where(tokens.advantages > 0, self.tau_positive, self.tau_negative)
        return -tokens.advantages * 4 / tau * (tau * (tokens.ratio - 1)).sigmoid()
