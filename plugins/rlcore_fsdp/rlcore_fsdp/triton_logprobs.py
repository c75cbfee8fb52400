"""Computes log-probabilities and entropy in one pass over the logits, which also prepares their gradient.

That pass stores each token's masses, which are its unnormalised probabilities, in the compute dtype. The target's entry
holds minus the sum of all the others. Up to a factor for each token, this is the gradient of its log-probability with
respect to its logits. So the backward pass is just two matrix products.
"""
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.logprobs import Extras, Head, Targets, add_product, chunk_rows, raw_logits
from rlcore_fsdp.local_weights import masters_of, summed_gradient
from rlcore_fsdp.triton_launch import Kernel

_STEP = 4096
_KEPT_CHUNKS = 4  # Kept logits are multiplied this many chunks at a time, which stays within 32-bit indices.
_LARGEST_SCORE = tl.constexpr(20.0)  # Above this, a row is shifted again, so that its masses stay far from overflow.


def can_score(head: Head, targets: Targets) -> bool:
    """Return whether `token_outputs` is written for this output layer and for what the targets ask."""
    is_plain = head.bias is None and head.up is None and not head.softcap and head.group is None
    return is_plain and targets.kept_ids is None and targets.top_ids is None and targets.extras == Extras()


def token_outputs(hidden: Tensor, head: Head, targets: Targets, keeps_logits: bool) -> dict[str, Tensor]:
    """Do as rlcore.logprobs.token_outputs does. With `keeps_logits`, each logit is kept in the compute dtype."""
    keeps_logits = keeps_logits and torch.is_grad_enabled()
    inverses = head.scale / targets.temperature.float()
    logprobs, entropy = _Scores.apply(hidden, head.weight, targets.ids, inverses, keeps_logits)
    return {"logprobs": logprobs, "entropy": entropy}


def rehearse(vocabulary: int, device: torch.device, dtype: torch.dtype) -> None:
    """Launch the kernel that nearly every step needs. This is for triton_launch.rehearsing."""
    weight = torch.empty(vocabulary, 16, device=device, dtype=dtype)
    floats = torch.empty(4, device=device)
    for masses in (None, weight):
        _exponentiate(weight[:1], weight, floats.long(), floats, floats, masses)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, inverses: Tensor, keeps: bool
    ) -> tuple[Tensor, Tensor]:
        statistics = inverses.new_empty(len(hidden), 4)
        ctx.masses = hidden.new_empty(len(hidden), len(weight)) if keeps else None
        for rows in _chunks(hidden, weight):
            masses = ctx.masses[rows] if keeps else None
            _exponentiate(hidden[rows], weight, ids[rows], inverses[rows], statistics[rows], masses)
        ctx.save_for_backward(hidden, weight, ids, inverses, statistics)
        ctx.masters = masters_of([weight])
        ctx.set_materialize_grads(False)
        return statistics[:, 0].clone(), statistics[:, 1].clone()

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, ids, inverses, statistics = ctx.saved_tensors
        kept = ctx.masses
        ctx.masses = None
        d_logprobs = torch.zeros_like(inverses) if d_logprobs is None else d_logprobs
        factors = -inverses / statistics[:, 2] * (d_logprobs if d_entropy is None else 1)
        d_hidden = torch.empty_like(hidden)
        summed = d_weight = None
        if ctx.needs_input_grad[1]:
            summed = summed_gradient(ctx.masters)
            d_weight = torch.zeros_like(weight, dtype=torch.float32) if summed is None else summed
        for rows in _chunks(hidden, weight, 1 if kept is None else _KEPT_CHUNKS):
            if kept is not None:
                masses = kept[rows]
            else:
                masses = hidden.new_empty(len(hidden[rows]), len(weight))
                _exponentiate(hidden[rows], weight, ids[rows], inverses[rows], statistics[rows].clone(), masses)
            if d_entropy is not None:
                gradients = torch.stack([d_logprobs[rows], d_entropy[rows]], 1)
                _add_entropy_gradient[(len(masses),)](
                    masses, ids[rows], statistics[rows], gradients, len(weight), _STEP, num_warps=16
                )
            d_hidden[rows] = raw_logits(masses, weight.T, None, None, None) * factors[rows, None]
            if d_weight is not None:
                add_product(d_weight, masses.T, (hidden[rows] * factors[rows, None]).to(masses.dtype))
            del masses  # Otherwise two chunks would exist at once.
        return d_hidden, d_weight if summed is None else None, None, None, None


def _chunks(hidden: Tensor, weight: Tensor, factor: int = 1) -> list[slice]:
    size = factor * chunk_rows(weight)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _exponentiate(
    hidden: Tensor, weight: Tensor, ids: Tensor, inverses: Tensor, statistics: Tensor, masses: Tensor | None
) -> None:
    logits = raw_logits(hidden, weight, None, None, None)
    _exponentiate_row[(len(logits),)](logits, ids, inverses, statistics, masses, len(weight), _STEP, num_warps=16)


@Kernel
@triton.jit
def _exponentiate_row(logits, ids, inverses, statistics, masses, SIZE: tl.constexpr, STEP: tl.constexpr):
    """A row's statistics are its log-probability, its entropy, the sum of its masses, and that without the target."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(ids + row)
    inverse = tl.load(inverses + row)
    logits += row * SIZE
    # Scores are shifted by the target's, which is known without a pass. Only a very unlikely target needs a second.
    shift = tl.load(logits + target)
    own_score = 0.0
    others = 0.0
    weighted = 0.0
    passes = 1
    while passes > 0:
        own_score = (tl.load(logits + target) - shift) * inverse
        tops = tl.full([STEP], float("-inf"), tl.float32)
        totals = tl.zeros([STEP], tl.float32)
        moments = tl.zeros([STEP], tl.float32)
        for start in range(0, SIZE, STEP):
            column = start + tl.arange(0, STEP)
            raw = tl.load(logits + column, column < SIZE, float("-inf"))
            counts = (column < SIZE) & (column != target)
            scores = tl.where(counts, (raw - shift) * inverse, 0.0)
            own = tl.where(counts, tl.exp(scores), 0.0)
            tops = tl.maximum(tops, raw)
            totals += own
            moments += own * scores
            if masses is not None:
                tl.store(masses + row * SIZE + column, own, column < SIZE)
        others = tl.sum(totals)
        weighted = tl.sum(moments)
        top = tl.max(tops)
        passes = ((top - shift) * inverse > _LARGEST_SCORE).to(tl.int32)
        shift = top
    total = others + tl.exp(own_score)
    tl.store(statistics + row * 4, own_score - tl.log(total))
    tl.store(statistics + row * 4 + 1, tl.log(total) - (weighted + tl.exp(own_score) * own_score) / total)
    tl.store(statistics + row * 4 + 2, total)
    tl.store(statistics + row * 4 + 3, others)
    if masses is not None:
        tl.debug_barrier()  # Another thread has written this place.
        tl.store(masses + row * SIZE + target, -others)


@Kernel
@triton.jit
def _add_entropy_gradient(masses, ids, statistics, gradients, SIZE: tl.constexpr, STEP: tl.constexpr):
    """Turn a row's masses into the gradient of both its log-probability and its entropy, up to the same factor."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(ids + row)
    logprob = tl.load(statistics + row * 4)
    entropy = tl.load(statistics + row * 4 + 1)
    total = tl.load(statistics + row * 4 + 2)
    d_logprob = tl.load(gradients + row * 2)
    d_entropy = tl.load(gradients + row * 2 + 1)
    at_target = d_entropy * tl.exp(logprob) * total * (logprob + entropy) - d_logprob * tl.load(
        statistics + row * 4 + 3
    )
    for start in range(0, SIZE, STEP):
        column = start + tl.arange(0, STEP)
        own = tl.load(masses + row * SIZE + column, column < SIZE, 0.0).to(tl.float32)
        logprobs = tl.log(tl.maximum(own / total, 1e-37))
        elsewhere = own * (d_logprob + d_entropy * (logprobs + entropy))
        tl.store(masses + row * SIZE + column, tl.where(column == target, at_target, elsewhere), column < SIZE)
