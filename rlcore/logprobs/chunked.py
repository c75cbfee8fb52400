"""Runs the output layer on a chunk of tokens at a time, forward and backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.logprobs.head import Head, add_product, raw_logits, shaped
from rlcore.logprobs.targets import Targets
from rlcore.logprobs.top import add_top_gradient, gathered, own_top, top_of_all_ranks
from rlcore.runtime.compiling import compile_over_rows
from rlcore.runtime.products import matmul

# These are the numbers of logits in a chunk.
_CPU_CHUNK = 2**23
_ACCELERATOR_CHUNK = 2**29
_LOGITS_PER_THREAD = 2**17  # This many logits and their temporaries fit into a CPU core's cache.
_BLOCK = 128  # Compiled code holds this many logits in registers, so that it reads them only once.
_OUTPUTS = ("logprobs", "entropy", "top_logprobs", "top_ids", "sum_squared_probs")


def token_outputs(
    hidden: Tensor, head: Head, targets: Targets, compiled: bool = False, keeps_logits: bool = False
) -> dict[str, Tensor]:
    """Return "logprobs" and "entropy" in fp32, and whatever else the targets ask for.

    They are of the distribution that was sampled from: after the temperature, and over the kept ids.
    With `keeps_logits`, the backward pass does not compute the logits again. That takes 4 bytes for each of them.
    """
    keeps_logits = keeps_logits and torch.is_grad_enabled()
    tensors = hidden, head.weight, head.bias, head.narrowed(hidden), head.up
    found = _Chunked.apply(*tensors, head, targets, compiled, keeps_logits)
    return {name: values for name, values in zip(_OUTPUTS, found, strict=True) if values is not None}


def chunk_size(is_cpu: bool) -> int:
    """Return the number of logits that are computed at a time."""
    return _CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK


def from_logits(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and the entropy from full logits, for a model whose output layer is not a Head."""
    outputs = outputs_from_logits(logits, targets)
    return outputs["logprobs"], outputs["entropy"]


def outputs_from_logits(logits: Tensor, targets: Targets) -> dict[str, Tensor]:
    """Do as `token_outputs` does from full logits."""
    logits = logits.float()
    _, keep = next(targets.chunks(max(len(logits), 1), logits.shape[1]), (None, None))
    logprobs, entropy, normalizer = _statistics(logits, targets.ids, targets.temperature, keep, 1.0, None)
    outputs = {"logprobs": logprobs, "entropy": entropy}
    if targets.top_ids is not None or targets.extras.top_k:
        values, outputs["top_ids"] = own_top(logits, Head(logits), targets, slice(None))
        outputs["top_logprobs"] = values / targets.temperature[:, None] - normalizer[:, None]
    if targets.extras.sum_squared_probs:
        doubled = _statistics(logits, targets.ids, targets.temperature / 2, keep, 1.0, None)[2]
        outputs["sum_squared_probs"] = (doubled - 2 * normalizer).exp()
    return outputs


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        narrow: Tensor | None,
        up: Tensor | None,
        head: Head,
        targets: Targets,
        compiled: bool,
        keeps_logits: bool,
    ) -> tuple[Tensor | None, ...]:
        statistics = _over_rows(_statistics, compiled, hidden.is_cpu)
        logprobs, entropy, normalizer = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        targets = targets.within(head.first_id, len(weight)) if head.group else targets
        ids = targets.ids.clamp(0, len(weight) - 1) if head.group else targets.ids
        count = targets.extras.top_k if targets.top_ids is None else targets.top_ids.shape[1]
        top = entropy.new_empty(len(hidden), count)
        top_ids = ids.new_empty(len(hidden), count)
        doubled = torch.empty_like(normalizer) if targets.extras.sum_squared_probs else None
        ctx.kept_logits = {}  # by a chunk's first row
        for rows, keep in targets.chunks(chunk_rows(weight), len(weight)):
            raw = raw_logits(hidden[rows], weight, bias, _some(narrow, rows), up)
            logprobs[rows], entropy[rows], normalizer[rows] = statistics(
                raw, ids[rows], targets.temperature[rows], keep, head.scale, head.softcap
            )
            if count:
                top[rows], top_ids[rows] = own_top(raw, head, targets, rows)
            if doubled is not None:  # Squaring the probabilities is the same as halving the temperature.
                doubled[rows] = statistics(
                    raw, ids[rows], targets.temperature[rows] / 2, keep, head.scale, head.softcap
                )[2]
            if keeps_logits:
                ctx.kept_logits[rows.start] = raw
            del raw  # Otherwise two chunks would exist at once.
        if head.group:
            logprobs, entropy, normalizer = _over_parts(logprobs, entropy, normalizer, targets, len(weight), head.group)
            if count:
                top, top_ids = top_of_all_ranks(top, top_ids, targets, head.group)
            if doubled is not None:
                doubled = torch.stack(
                    gathered(doubled.nan_to_num(-torch.inf, neginf=-torch.inf), head.group)
                ).logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, narrow, up, entropy, normalizer, top_ids)
        ctx.head = head
        ctx.targets = targets
        ctx.compiled = compiled
        ctx.set_materialize_grads(False)
        squares = None if doubled is None else (doubled - 2 * normalizer).exp()
        if not count:
            return logprobs, entropy, None, None, squares
        top_logprobs = head.shape(top) / targets.temperature[:, None] - normalizer[:, None]
        return logprobs, entropy, top_logprobs, top_ids, squares

    @staticmethod
    def backward(
        ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None, d_top: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, narrow, up, entropy, normalizer, top_ids = ctx.saved_tensors
        head, targets = ctx.head, ctx.targets
        gradient = _over_rows(_raw_gradient, ctx.compiled, hidden.is_cpu)
        d_logprobs = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        d_narrow = None if narrow is None else torch.empty_like(narrow)
        d_up = torch.zeros_like(up, dtype=torch.float32) if ctx.needs_input_grad[4] else None
        for rows, keep in targets.chunks(chunk_rows(weight), len(weight)):
            if (raw := ctx.kept_logits.pop(rows.start, None)) is None:
                raw = raw_logits(hidden[rows], weight, bias, _some(narrow, rows), up)
            d_raw = gradient(
                raw,
                targets.ids[rows],
                targets.temperature[rows],
                keep,
                head.scale,
                head.softcap,
                normalizer[rows],
                entropy[rows],
                d_logprobs[rows],
                _some(d_entropy, rows),
                None if d_top is None else d_top[rows].sum(1),
                # The two parts of the top k's gradient nearly cancel, so they are added before any rounding.
                weight.dtype if d_top is None else torch.float32,
            )
            if d_top is not None:
                add_top_gradient(d_raw, raw, top_ids[rows], d_top[rows], targets.temperature[rows], head)
                d_raw = d_raw.to(weight.dtype)
            del raw
            d_hidden[rows] = matmul(d_raw, weight)
            if d_weight is not None:
                add_product(d_weight, d_raw.T, hidden[rows])
            if d_bias is not None:
                d_bias += d_raw.sum(0, dtype=torch.float32)
            if d_narrow is not None:
                torch.mm(d_raw, up, out=d_narrow[rows])
            if d_up is not None:
                add_product(d_up, d_raw.T, narrow[rows])
            del d_raw
        return d_hidden, d_weight, d_bias, d_narrow, d_up, None, None, None, None


def _over_rows(function: Callable[..., Any], compiled: bool, is_cpu: bool) -> Callable[..., Any]:
    """Wrap a row-wise function of logits: compile it if asked, and otherwise run it in small blocks on a CPU."""
    if compiled:
        return compile_over_rows(function)
    return functools.partial(_by_few_rows, function) if is_cpu else function


def _by_few_rows(function: Callable[..., Any], raw: Tensor, *others: Any) -> Any:
    """Call the function on a few rows at a time, so that its temporaries stay small, and concatenate its outputs."""
    count = max(_LOGITS_PER_THREAD * torch.get_num_threads() // raw.shape[1], 1)
    parts = []
    for start in range(0, len(raw), count):
        rows = slice(start, start + count)
        parts.append(function(raw[rows], *(each[rows] if isinstance(each, Tensor) else each for each in others)))
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]


def _some(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]


def _statistics(
    raw: Tensor, ids: Tensor, temperature: Tensor, keep: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    scores = shaped(raw, scale, softcap) * (1 / temperature[:, None])
    if torch.compiler.is_compiling() and keep is None and raw.shape[1] % _BLOCK == 0:
        entropies, normalizers = _entropy_and_normalizer(scores.unflatten(1, (-1, _BLOCK)))
        entropy, normalizer = _entropy_and_normalizer(normalizers)
        entropy = entropy + ((normalizers - normalizer[:, None]).exp() * entropies).sum(1)
    else:
        entropy, normalizer = _entropy_and_normalizer(scores, keep)
    chosen = shaped(raw.gather(1, ids[:, None])[:, 0], scale, softcap) * (1 / temperature)
    return chosen - normalizer, entropy, normalizer


def _entropy_and_normalizer(scores: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
    kept = scores if keep is None else scores.masked_fill(~keep, -torch.inf)
    top = kept.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(kept.dtype).min)
    weights = (kept - top).exp()
    total = weights.sum(-1)
    return total.log() - (weights * (scores - top)).sum(-1) / total, top[..., 0] + total.log()


def _over_parts(
    logprobs: Tensor, entropy: Tensor, normalizer: Tensor, targets: Targets, count: int, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor, Tensor]:
    """Combine each rank's statistics over its own `count` ids into those of the whole vocabulary."""
    if targets.kept_counts is not None:  # A shard may hold none of the kept ids.
        is_empty = targets.kept_counts.to(entropy.device) == 0
        entropy = entropy.masked_fill(is_empty, 0)
        normalizer = normalizer.masked_fill(is_empty, -torch.inf)
    own = torch.stack([logprobs, entropy, normalizer, ((targets.ids >= 0) & (targets.ids < count)).float()])
    logprobs, entropy, normalizer, has_target = torch.stack(gathered(own, group), 1)
    shares = normalizer.log_softmax(0)  # These are the logs of the ranks' shares of the probability.
    return (
        torch.where(has_target.bool(), logprobs + shares, 0).sum(0),
        (shares.exp() * entropy + torch.special.entr(shares.exp())).sum(0),
        normalizer.logsumexp(0),
    )


def _raw_gradient(
    raw: Tensor,
    ids: Tensor,
    temperature: Tensor,
    keep: Tensor | None,
    scale: float,
    softcap: float | None,
    normalizer: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
    d_others: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    logits, inverse = shaped(raw, scale, softcap), 1 / temperature[:, None]
    logprobs = logits * inverse - normalizer[:, None]
    probs = logprobs.exp() if keep is None else torch.where(keep, logprobs.exp(), 0)
    is_target = torch.arange(raw.shape[1], device=raw.device) == ids[:, None]
    d_scores = (is_target.float() - probs) * d_logprobs[:, None]
    if d_entropy is not None:
        d_scores = d_scores - d_entropy[:, None] * probs * (logprobs + entropy[:, None])
    if d_others is not None:  # This is the summed gradient of other ids' log-probabilities, through the normaliser.
        d_scores = d_scores - probs * d_others[:, None]
    if softcap:
        d_scores = d_scores * (1 - (logits / softcap) ** 2)
    return (d_scores * (scale * inverse)).to(dtype)


def chunk_rows(weight: Tensor) -> int:
    """Return the number of tokens whose logits are computed at a time, for this output layer's weight."""
    rows = chunk_size(weight.is_cpu) // len(weight)
    return rows // 128 * 128 or 128
