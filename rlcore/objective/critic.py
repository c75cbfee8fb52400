"""Defines the critic's loss and metrics."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import per_token, to_device


@dataclass
class ValueObjective:
    """Computes PPO's clipped value loss, and is called as an Objective is.

    With R the return, the loss is max((v - R)^2, (clip(v, v_old - clip, v_old + clip) - R)^2) / 2.
    """

    clip: float
    weight: float = 1.0  # It scales the gradient, but not the reported loss.

    needs = frozenset[str]()

    def __call__(self, batch: TensorDict, outputs: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the scalar to differentiate, and the totals to report."""
        values = outputs["values"]
        if not len(values):
            return values.sum(), {}
        known = (
            batch["trained", "values"],
            batch["trained", "returns"],
            per_token(batch, batch["sequences", "weight"]),
        )
        old, returns, weights = (to_device(column, values.device) for column in known)
        plain = (values - returns).square()
        clipped = (values.clamp(old - self.clip, old + self.clip) - returns).square()
        loss = (torch.where(clipped > plain, clipped, plain) * weights).sum() / 2
        return self.weight * loss, {"loss": loss.detach(), "clip_fraction": (clipped > plain).sum()}


def value_metrics(values: Tensor, returns: Tensor) -> dict[str, float]:
    """Return the mean value, the mean return, and the fraction of the returns' variance that the values explain."""
    unexplained = (returns - values).var(correction=0) / (returns.var(correction=0) + 1e-8)
    return {
        "value": values.mean().item(),
        "return": returns.mean().item(),
        "explained_variance": 1 - unexplained.item(),
    }
