"""Corrects for the mismatch between the sampler and the trained policy, by importance sampling or rejection."""

import torch
from torch import Tensor

from rlcore.config.schema import CorrectionConfig, Level
from rlcore.objective.tokens import Tokens


def correction_weights(settings: CorrectionConfig, log_ratio: Tensor, tokens: Tokens) -> Tensor:
    """Return each token's weight, from the log of the trainer's probability over the sampler's.

    Truncated importance sampling: Ionides, 2008. A rejected token gets 0, and still counts in the aggregation.
    """
    weights = torch.ones_like(log_ratio)
    if settings.importance:
        ratio = _ratio(log_ratio, tokens, settings.importance)
        weights = ratio.clamp(max=settings.cap)
        tokens.log("correction/capped", ratio > settings.cap)
    if settings.reject:
        ratio = _ratio(log_ratio, tokens, settings.reject)
        low, high = settings.bounds
        is_kept = (low <= ratio) & (ratio <= high)
        weights = weights * is_kept
        tokens.log("correction/rejected", ~is_kept)
    tokens.log("correction/kl", log_ratio.expm1() - log_ratio)
    tokens.log("correction/weight", weights)
    tokens.log("correction/weight/max", weights)
    tokens.log("correction/weight_squared", weights.square())
    return weights


def _ratio(log_ratio: Tensor, tokens: Tokens, level: Level) -> Tensor:
    if level != "token":
        log_ratio = tokens.sequence_mean(log_ratio) if level == "geometric" else tokens.sequence_sum(log_ratio)
    return log_ratio.clamp(-20, 20).exp()
