"""What a critic is trained on."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import per_token, to_device


@dataclass
class ValueObjective:
    """max((v - R)^2, (clip(v, v_old - clip, v_old + clip) - R)^2) / 2, with R the return. As an Objective is called."""

    clip: float
    weight: float = 1.0  # of the gradient

    needs = frozenset[str]()

    def __call__(self, batch: TensorDict, outputs: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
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
    unexplained = (returns - values).var(correction=0) / (returns.var(correction=0) + 1e-8)
    return {
        "value": values.mean().item(),
        "return": returns.mean().item(),
        "explained_variance": 1 - unexplained.item(),
    }
