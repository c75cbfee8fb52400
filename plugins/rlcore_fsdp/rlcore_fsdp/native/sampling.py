"""Draws a token for each row of logits, from that row's own seed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore import Sampling
from rlcore.batches import to_device
from rlcore.episodes import Ids

BLOCK = 128  # A block of this many tokens is drawn first, and then a token in it, which avoids rounding a long sum.
Chooser = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # It does what `choose` does.


@dataclass
class Samples:
    """Holds one sampled token and its log-probability for each row."""

    ids: Tensor
    logprobs: Tensor
    kept: dict[int, Ids]  # The ids that top-k and top-p kept, by row, if a request asked for them.


def choose(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token and its log-probability for each row.

    A row of the fp64 `draws` has the inverse of the temperature, and two uniform numbers.
    """
    inverse, first, second = draws.split(1, dim=1)
    inverse = inverse.float()
    masses = _block_masses(logits, inverse)
    candidates = _draw(masses, first) * BLOCK + torch.arange(BLOCK, device=logits.device)
    scores = logits.gather(1, candidates.clamp(max=logits.shape[1] - 1)) * inverse
    choice = _draw(scores.masked_fill(candidates >= logits.shape[1], -torch.inf), second)
    ids = candidates.gather(1, choice)[:, 0].clamp(max=logits.shape[1] - 1)  # for NaN, which the caller reports
    return ids, scores.gather(1, choice)[:, 0] - masses.logsumexp(1)


def sample(
    logits: Tensor, samplings: list[Sampling], seeds: list[int], indices: list[int], chooser: Chooser = choose
) -> Samples:
    """Draw a token for each row, overwriting the fp32 `logits`. `indices` counts each row's earlier tokens."""
    inverses = [1 / (each.temperature or 1) for each in samplings]
    draws = to_device(np.column_stack([inverses, _uniforms(seeds, indices)]), logits.device)
    kept = _truncate(logits, draws[:, :1], samplings)
    return Samples(*chooser(logits, draws), kept)


def _uniforms(seeds: list[int], indices: list[int]) -> np.ndarray:
    """Return two numbers in [0, 1) for each row: outputs 2i + 1 and 2i + 2 of SplitMix64 (Steele et al., 2014)."""
    counters = 2 * np.array(indices, np.uint64)[:, None] + np.array([1, 2], np.uint64)
    state = np.array(seeds, np.uint64)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(11)) / 2**53


def _block_masses(logits: Tensor, inverse: Tensor) -> Tensor:
    scores = F.pad(logits * inverse, (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    return scores.unflatten(1, (-1, BLOCK)).logsumexp(2)


def _draw(scores: Tensor, uniform: Tensor) -> Tensor:
    """Draw by inverting the CDF, which never picks a score of minus infinity."""
    cumulative = scores.double().softmax(1).cumsum(1)
    return (cumulative[:, :-1] <= uniform * cumulative[:, -1:]).sum(1, keepdim=True)


def _truncate(logits: Tensor, inverse: Tensor, samplings: list[Sampling]) -> dict[int, Ids]:
    """Set the logits that top-k and top-p exclude to minus infinity. Greedy decoding is a top-k of 1."""
    rows = [row for row, each in enumerate(samplings) if each.truncates or not each.temperature]
    if not rows:
        return {}
    device = logits.device
    vocabulary = logits.shape[1]
    top_k = [min(samplings[row].top_k or vocabulary, vocabulary) if samplings[row].temperature else 1 for row in rows]
    top_p = [samplings[row].top_p for row in rows]
    index, k, p = (to_device(np.array(values), device) for values in (rows, top_k, top_p))
    best, ids = logits[index].topk(max(top_k))
    rank = torch.arange(max(top_k), device=device)
    keep = rank < k[:, None]
    if min(top_p) < 1:
        probs = (best * inverse[index].float()).masked_fill(~keep, -torch.inf).softmax(1)
        keep &= (probs.cumsum(1) - probs < p[:, None]) | (p[:, None] == 1) | (rank == 0)
    logits.index_fill_(0, index, -torch.inf)
    logits[index[:, None], ids] = best.masked_fill(~keep, -torch.inf)
    if not any(samplings[row].return_kept_ids for row in rows):
        return {}
    kept = np.split(ids[keep].int().cpu().numpy(), keep.sum(1).cumsum(0).tolist()[:-1])
    return dict(zip(rows, kept, strict=True))
