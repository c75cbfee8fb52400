"""Samples in padded batches with transformers' own code, for a model that cannot be packed."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.native.cache import PAGE
from rlcore_fsdp.native.runner import PendingSamples
from rlcore_fsdp.native.sampling import sample
from rlcore_fsdp.native.sequence import Sequence
from rlcore_fsdp.padding import pad
from rlcore_fsdp.probe import attempt, require_agreement, rotary_limit, trial_ids
from rlcore_fsdp.transformer import Transformer

_SCORES = 2**27  # The limit on one head's attention scores in prefill, where transformers may hold them all.

# Maps each row's logits to its next token, or returns None once every row is done.
Choose = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Abilities:
    """Records which features of transformers' `generate` give correct results for a model."""

    caches: bool  # Without a KV cache, each token takes a forward pass over all earlier ones.
    pads: bool  # Without left padding, a batch's prompts must be equally long.

    @classmethod
    def of(cls, transformer: Transformer) -> "Abilities":
        """Find the abilities by comparing short generations with plain forward passes."""
        short, long = np.split(trial_ids(transformer, 24), [5])
        caches = not attempt(functools.partial(_try_generating, transformer, [long, long[::-1]]))
        return cls(caches, caches and not attempt(functools.partial(_try_generating, transformer, [short, long])))


class PaddedScheduler:
    """Samples one static batch at a time, with the same methods as the continuous-batching Scheduler."""

    def __init__(
        self, transformer: Transformer, max_sequences: int, page_budget: int, interrupted: threading.Event
    ) -> None:
        self._transformer = transformer
        self._max_sequences = max_sequences
        self.page_budget = page_budget  # This bounds a batch at its longest, padding included.
        self._interrupted = interrupted
        self._abilities = Abilities.of(transformer)
        may_pad = transformer.batchable_length and (self._abilities.pads or not self._abilities.caches)
        self._paddable_length = rotary_limit(transformer) if may_pad else 0
        self._waiting: deque[Sequence] = deque()

    cached_tokens = 0

    @property
    def busy(self) -> bool:
        """Whether any sequence is waiting."""
        return bool(self._waiting)

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences for a later batch."""
        self._waiting += sequences

    def step(self) -> list[Sequence]:
        """Sample one batch to its end, and return its sequences."""
        rows = self._next_batch()
        drawn = 0

        def choose(logits: Tensor) -> Tensor | None:
            nonlocal drawn
            seeds = [sequence.request.seed for sequence in rows]
            samples = sample(logits, [sequence.sampling for sequence in rows], seeds, [drawn] * len(rows))
            drawn += 1
            tokens, logprobs, kept = PendingSamples(samples).wait()
            for row, sequence in enumerate(rows):
                if not sequence.done:
                    sequence.append(tokens[row], logprobs[row], kept.get(row))
            is_over = self._interrupted.is_set() or all(sequence.done for sequence in rows)
            return None if is_over else samples.ids

        run = _generate if self._abilities.caches else _generate_without_cache
        max_new_tokens = max(sequence.sampling.max_new_tokens for sequence in rows)
        run(self._transformer, [sequence.request.token_ids for sequence in rows], max_new_tokens, choose)
        return rows

    def abort(self) -> list[Sequence]:
        """Remove and return every waiting sequence."""
        ended = list(self._waiting)
        self._waiting = deque()
        return ended

    def drop_prefixes(self) -> None:
        """Do nothing, since transformers' KV cache lasts only as long as its batch."""

    def release_memory(self) -> None:
        """Do nothing, since no KV cache outlives a batch."""

    def weights_moved(self) -> None:
        """Do nothing, since no CUDA graph holds the weights' addresses."""

    def _next_batch(self) -> list[Sequence]:
        """Take the oldest sequence, and as many others as can run beside it."""
        rows = [self._waiting.popleft()]
        first = prompt = len(rows[0].request.token_ids)
        new = rows[0].sampling.max_new_tokens
        left: deque[Sequence] = deque()
        for sequence in self._waiting:
            length = len(sequence.request.token_ids)
            longest = max(prompt, length)
            longest_new = max(new, sequence.sampling.max_new_tokens)
            count = len(rows) + 1
            is_alike = length == first == prompt or longest + longest_new <= self._paddable_length
            fits = count * (longest + longest_new) <= self.page_budget * PAGE and count * longest**2 <= _SCORES
            if is_alike and fits and count <= self._max_sequences:
                rows.append(sequence)
                prompt = longest
                new = longest_new
            else:
                left.append(sequence)
        self._waiting = left
        return rows


def _generate(transformer: Transformer, prompts: list[np.ndarray], max_new_tokens: int, choose: Choose) -> None:
    is_over = False

    def force_our_choice(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal is_over
        chosen = None if is_over else choose(logits)
        is_over = chosen is None
        forced = torch.zeros_like(logits)
        return forced if chosen is None else forced.scatter_(1, chosen[:, None], 1)

    def stop(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
        return torch.full((len(prompts),), is_over, device=ids.device)

    ids, mask = pad(prompts, transformer.device, on_left=True)
    transformer.unpack()
    transformer.model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max_new_tokens,
        logits_processor=[force_our_choice],
        stopping_criteria=[stop],
    )


def _generate_without_cache(
    transformer: Transformer, prompts: list[np.ndarray], max_new_tokens: int, choose: Choose
) -> None:
    for _ in range(max_new_tokens):
        if (chosen := choose(_next_logits(transformer, prompts))) is None:
            return
        prompts = [np.append(ids, token) for ids, token in zip(prompts, chosen.tolist(), strict=True)]


def _next_logits(transformer: Transformer, sequences: list[np.ndarray]) -> Tensor:
    ends = to_device(np.array([len(ids) - 1 for ids in sequences]), transformer.device)
    last = transformer.padded(*pad(sequences, transformer.device))[torch.arange(len(ends)), ends]
    return transformer.head.logits(last) if transformer.has_plain_head else last.float()


@torch.no_grad()
def _try_generating(transformer: Transformer, prompts: list[np.ndarray]) -> None:
    """Compare the first prompt's logits, token after token, with a plain forward pass."""
    tokens = trial_ids(transformer, 4)
    found = list[Tensor]()
    # Some models skip the padding token when they count positions.
    tokens[1] = max(getattr(transformer.config, "pad_token_id", None) or 0, 0)

    def choose(logits: Tensor) -> Tensor:
        found.append(logits[0].clone())
        return torch.full((len(prompts),), int(tokens[len(found) - 1]), device=logits.device)

    _generate(transformer, prompts, len(tokens), choose)
    expected = [_next_logits(transformer, [np.append(prompts[0], tokens[:count])]) for count in range(len(tokens))]
    require_agreement(transformer, torch.stack(found), torch.cat(expected), "it generates other logits")
