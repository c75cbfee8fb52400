"""The load-balancing loss of a mixture of experts, for supervised training."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.packing import Ints
from rlcore_fsdp.routing import Routers
from rlcore_fsdp.ulysses import Ulysses


def balance_loss(
    routers: Routers, batch: TensorDict, paths: list[Ints], share: slice, ulysses: Ulysses | None
) -> Tensor:
    """Return DeepSeek-V3's sequence-wise balance loss for this rank's tokens: weighted as the loss is, and as a total.

    `paths` are the tree nodes of each sequence that has a trained token. Since each sequence has its own loads, neither
    packing nor splitting changes the loss.
    """
    sequences = batch["sequences"][batch["sequences", "trained"] > 0]
    members = np.zeros((len(sequences), share.stop - share.start), np.float32)
    for row, path in zip(members, paths, strict=False):
        row[path[(share.start <= path) & (path < share.stop)] - share.start] = 1
    scores, chosen = routers.scores_and_choices()  # [layers, tokens, experts] and [layers, tokens, top-k]
    membership = to_device(members, scores.device)
    loads = membership @ torch.zeros_like(scores).scatter_(2, chosen, 1.0)
    if ulysses:
        loads = ulysses.summed(loads)
    products = (loads * (membership @ (scores / (scores.sum(2, keepdim=True) + 1e-20)))).sum((0, 2))
    lengths = torch.tensor([len(path) for path in paths[: len(sequences)]])
    factors = sequences["trained"] * scores.shape[2] / (chosen.shape[2] * lengths**2)
    return to_device(torch.stack([factors * sequences["weight"], factors]), scores.device) @ products
