"""AdamW, on torch's fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.optim.adamw import adamw

from rlcore.config import OptimConfig
from rlcore.contracts import Shard, Weight

StateShapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass
class AdamW:
    """AdamW keeps two fp32 moments, which take 8 bytes for each parameter."""

    def state_of(self, weight: Weight) -> StateShapes:
        """Return a step count and the two moments."""
        moment = (weight.shape, torch.float32)
        return {"step": ((), torch.float32), "exp_avg": moment, "exp_avg_sq": moment}

    def update(self, shards: Sequence[Shard], settings: OptimConfig, lr: float) -> None:
        """Update the weights that decay in one launch, and the others in another."""
        for decays in (True, False):
            if group := [shard for shard in shards if shard.weight.decays == decays]:
                adamw(
                    [shard.master for shard in group],
                    [shard.gradient for shard in group],
                    [shard.state["exp_avg"] for shard in group],
                    [shard.state["exp_avg_sq"] for shard in group],
                    [],
                    [shard.state["step"] for shard in group],
                    fused=True,
                    amsgrad=False,
                    beta1=settings.betas[0],
                    beta2=settings.betas[1],
                    lr=lr,
                    weight_decay=settings.weight_decay if decays else 0.0,
                    eps=settings.eps,
                    maximize=False,
                )
