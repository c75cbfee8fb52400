"""The slow path, for a model that cannot be packed: transformers' own `generate`, a prompt's samples at a time."""

import threading
from collections import deque

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.native.runner import Flight
from rlcore_fsdp.native.sampling import sample
from rlcore_fsdp.native.sequence import Sequence
from rlcore_fsdp.transformer import Transformer


class UnpackedScheduler:
    def __init__(self, transformer: Transformer, max_sequences: int, interrupted: threading.Event) -> None:
        self._transformer, self._max_sequences, self._interrupted = transformer, max_sequences, interrupted
        self._waiting: deque[Sequence] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def step(self) -> list[Sequence]:
        rows = [self._waiting.popleft()]
        prompt, device = rows[0].request.token_ids, self._transformer.device
        while self._waiting and len(rows) < self._max_sequences:
            if not np.array_equal(self._waiting[0].request.token_ids, prompt):
                break
            rows.append(self._waiting.popleft())

        def force_our_samples(ids: Tensor, logits: Tensor) -> Tensor:
            indices = [ids.shape[1] - len(prompt)] * len(rows)
            samples = sample(logits, [s.sampling for s in rows], [s.request.seed for s in rows], indices, False)
            tokens, logprobs, kept = Flight(samples).land()
            for row, sequence in enumerate(rows):
                if not sequence.done:
                    sequence.append(tokens[row], logprobs[row], kept.get(row))
            return torch.zeros_like(logits).scatter_(1, samples.ids[:, None], 1)

        def is_over(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            over = self._interrupted.is_set() or all(sequence.done for sequence in rows)
            return torch.full((len(rows),), over, device=device)

        ids = to_device(np.tile(prompt.astype(np.int64), (len(rows), 1)), device)
        self._transformer.unpack()
        self._transformer.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max(sequence.sampling.max_new_tokens for sequence in rows),
            logits_processor=[force_our_samples],
            stopping_criteria=[is_over],
        )
        return rows

    def abort(self) -> list[Sequence]:
        ended, self._waiting = list(self._waiting), deque()
        return ended

    def release_memory(self) -> None:
        pass
