"""Sampling for a model that cannot be packed: many prompts at once, through transformers' own code."""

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
from rlcore_fsdp.native.runner import Flight
from rlcore_fsdp.native.sampling import sample
from rlcore_fsdp.native.sequence import Sequence
from rlcore_fsdp.padding import pad
from rlcore_fsdp.probe import attempt, require_agreement, rotary_limit, trial_ids
from rlcore_fsdp.transformer import Transformer

_SCORES = 2**27  # of one head in a batch's first pass, in which transformers may hold them all

# From each row's logits to its next token, or to None once every row is done.
Choose = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Abilities:
    """What transformers' `generate` gets right for a model."""

    caches: bool  # without its cache, each token takes a forward pass over all earlier ones
    pads: bool  # without padding on the left, a batch's prompts must be equally long

    @classmethod
    def of(cls, transformer: Transformer) -> "Abilities":
        short, long = np.split(trial_ids(transformer, 24), [5])
        caches = not attempt(functools.partial(_try_generating, transformer, [long, long[::-1]]))
        return cls(caches, caches and not attempt(functools.partial(_try_generating, transformer, [short, long])))


class PaddedScheduler:
    def __init__(
        self, transformer: Transformer, max_sequences: int, page_budget: int, interrupted: threading.Event
    ) -> None:
        self._transformer = transformer
        self._max_sequences = max_sequences
        self.page_budget = page_budget  # for a batch at its longest, with its padding
        self._interrupted = interrupted
        self._abilities = Abilities.of(transformer)
        may_pad = transformer.batchable_length and (self._abilities.pads or not self._abilities.caches)
        self._paddable_length = rotary_limit(transformer) if may_pad else 0
        self._waiting: deque[Sequence] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def step(self) -> list[Sequence]:
        """Samples one batch to its end."""
        rows = self._next_batch()
        drawn = 0

        def choose(logits: Tensor) -> Tensor | None:
            nonlocal drawn
            seeds = [sequence.request.seed for sequence in rows]
            samples = sample(logits, [sequence.sampling for sequence in rows], seeds, [drawn] * len(rows), False)
            drawn += 1
            tokens, logprobs, kept = Flight(samples).land()
            for row, sequence in enumerate(rows):
                if not sequence.done:
                    sequence.append(tokens[row], logprobs[row], kept.get(row))
            is_over = self._interrupted.is_set() or all(sequence.done for sequence in rows)
            return None if is_over else samples.ids

        run = _generate if self._abilities.caches else _generate_without_cache
        most = max(sequence.sampling.max_new_tokens for sequence in rows)
        run(self._transformer, [sequence.request.token_ids for sequence in rows], most, choose)
        return rows

    def abort(self) -> list[Sequence]:
        ended, self._waiting = list(self._waiting), deque()
        return ended

    def release_memory(self) -> None:
        pass

    def _next_batch(self) -> list[Sequence]:
        """The oldest sequence, and as many others as can run beside it."""
        rows = [self._waiting.popleft()]
        first = prompt = len(rows[0].request.token_ids)
        new = rows[0].sampling.max_new_tokens
        left: deque[Sequence] = deque()
        for sequence in self._waiting:
            length = len(sequence.request.token_ids)
            longest, most = max(prompt, length), max(new, sequence.sampling.max_new_tokens)
            count = len(rows) + 1
            is_alike = length == first == prompt or longest + most <= self._paddable_length
            fits = count * (longest + most) <= self.page_budget * PAGE and count * longest**2 <= _SCORES
            if is_alike and fits and count <= self._max_sequences:
                rows.append(sequence)
                prompt, new = longest, most
            else:
                left.append(sequence)
        self._waiting = left
        return rows


def _generate(transformer: Transformer, prompts: list[np.ndarray], most_tokens: int, choose: Choose) -> None:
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
        max_new_tokens=most_tokens,
        logits_processor=[force_our_choice],
        stopping_criteria=[stop],
    )


def _generate_without_cache(
    transformer: Transformer, prompts: list[np.ndarray], most_tokens: int, choose: Choose
) -> None:
    for _ in range(most_tokens):
        if (chosen := choose(_next_logits(transformer, prompts))) is None:
            return
        prompts = [np.append(ids, token) for ids, token in zip(prompts, chosen.tolist(), strict=True)]


def _next_logits(transformer: Transformer, sequences: list[np.ndarray]) -> Tensor:
    ends = to_device(np.array([len(ids) - 1 for ids in sequences]), transformer.device)
    last = transformer.padded(*pad(sequences, transformer.device))[torch.arange(len(ends)), ends]
    return transformer.head.logits(last) if transformer.has_plain_head else last.float()


@torch.no_grad()
def _try_generating(transformer: Transformer, prompts: list[np.ndarray]) -> None:
    """Compares the first prompt's logits, token after token, with a plain forward pass."""
    tokens, found = trial_ids(transformer, 4), list[Tensor]()
    tokens[1] = max(getattr(transformer.config, "pad_token_id", None) or 0, 0)  # which some models' positions skip

    def choose(logits: Tensor) -> Tensor:
        found.append(logits[0].clone())
        return torch.full((len(prompts),), int(tokens[len(found) - 1]), device=logits.device)

    _generate(transformer, prompts, len(tokens), choose)
    expected = [_next_logits(transformer, [np.append(prompts[0], tokens[:count])]) for count in range(len(tokens))]
    require_agreement(transformer, torch.stack(found), torch.cat(expected), "it generates other logits")
