"""Continuous batching: each step admits what fits, decodes a token for every sequence, and lets finished ones go."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from rlcore import Request, RunError
from rlcore.batches import to_device
from rlcore_fsdp.encoder import AHEAD, POSITIONS, MediaInputs, text_marks
from rlcore_fsdp.native.cache import PAGE, Cache, Pool, Span
from rlcore_fsdp.native.cached_pass import Block
from rlcore_fsdp.native.runner import Decoder, PendingSamples, TorchRunner
from rlcore_fsdp.native.sampling import sample
from rlcore_fsdp.native.sequence import Sequence
from rlcore_fsdp.transformer import Transformer

_PREFILL_TOKENS = 8192  # The number of tokens in one prefill pass.
_Job = tuple[Span, Span, np.ndarray]  # A job is the preceding span, the span to prefill, and its tokens.


@dataclass(eq=False)
class _Group:
    """Holds the running samples of a prompt. The prompt's last token is decoded as each sample's first own token."""

    prompt: Span
    own: dict[Sequence, Span] = field(default_factory=dict)


@dataclass
class Scheduler:
    """Admits, prefills, decodes and preempts sequences, within a budget of KV cache pages."""

    transformer: Transformer
    cache: Cache
    prefill: TorchRunner
    decode: Decoder
    page_budget: int
    max_sequences: int
    compiled: bool

    def __post_init__(self) -> None:
        self._waiting: deque[Sequence] = deque()
        self._groups: dict[bytes, _Group] = {}
        self._running: dict[Sequence, bytes] = {}  # They are ordered oldest first, each with its group's key.
        self._pending_rows: dict[Sequence, int] = {}  # Each sequence has its row in the pending samples.
        self._pending: PendingSamples | None = None
        self._head = self.transformer.head
        self._sees_whole_images = any(shape.window.whole_images for shape in self.transformer.needs.attentions)
        # An accelerator would finish a narrow model's pass in half the time that the host takes to launch it.
        is_narrow = self._head.weight.shape[1] <= 1024 and self.transformer.device.type != "cpu"
        self._prefill_tokens = _PREFILL_TOKENS * (2 if is_narrow else 1)

    @property
    def busy(self) -> bool:
        """Whether any sequence is waiting or running."""
        return bool(self._waiting or self._running)

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences, and grow the KV cache to what all could need at their longest, within the budget."""
        self._waiting += sequences
        self._grow()

    def step(self) -> list[Sequence]:
        """Run one decoding step, and return the sequences that are done."""
        finished = self._collect() if self._lacks_pages() else []
        while self._lacks_pages():  # Preempt the youngest sequence, which is prefilled again later.
            youngest = next(reversed(self._running))
            self._leave(youngest)
            self._waiting.appendleft(youngest)
        finished += self._admit()
        rows, pending = self._launch()
        finished += self._collect()
        self._pending_rows = rows
        self._pending = pending
        # An accelerator runs this step while the CPU handles the previous step's samples.
        return finished + self._collect() if self.transformer.device.type == "cpu" else finished

    def abort(self) -> list[Sequence]:
        """Remove and return every running and waiting sequence."""
        ended = [*self._collect(), *self._running, *self._waiting]
        for sequence in list(self._running):
            self._leave(sequence)
        self._waiting.clear()
        return ended

    def release_memory(self) -> None:
        """Free the KV cache."""
        self.cache.clear()

    def weights_moved(self) -> None:
        """Forget the CUDA graphs, which hold the weights' earlier addresses."""
        self.decode.drop_graphs()

    def _grow(self) -> None:
        everyone = [*self._running, *self._waiting]
        prompts = {_key(sequence): len(sequence.request.token_ids) - 1 for sequence in everyone}
        longest_prompts = sorted(prompts.values())[-self.max_sequences :]
        longest_samples = sorted(sequence.sampling.max_new_tokens for sequence in everyone)[-self.max_sequences :]

        def pages(lengths: list[int]) -> dict[Pool, int]:
            return {pool: sum(map(pool.pages_for, lengths)) for pool in self.cache.pools}

        one = pages(longest_prompts[-1:] + longest_samples[-1:])
        # Most samples end early. So that many can run, the states and windows that each needs anyway come first.
        likely = pages(longest_prompts + [-(-length // 4) for length in longest_samples])
        worst_case = pages(longest_prompts + longest_samples)
        # Growing by half at a time keeps reallocations rare.
        ahead = {pool: pool.size * 3 // 2 * (count > pool.size) for pool, count in worst_case.items()}
        self.cache.grow([one, likely, worst_case, ahead], self.page_budget)

    def _lacks_pages(self) -> bool:
        """Return whether a pool lacks pages for the next token of every running sequence."""
        for pool in self.cache.token_pools:
            if len(pool.free) < len(self._running):
                pairs = (pair for group in self._groups.values() for pair in group.own.items())
                growing = [span for sequence, span in pairs if _goes_on(sequence, span) and span.length % PAGE == 0]
                if len(pool.free) < sum(len(span.pages[pool]) < pool.ring for span in growing):
                    return True
        return False

    def _admit(self) -> list[Sequence]:
        """Prefill the waiting sequences that fit, and return those that were cancelled while they waited."""
        if not self._waiting or len(self._running) >= self.max_sequences:
            return []
        cancelled: list[Sequence] = []
        prompts: list[_Job] = []
        samples: list[_Job] = []  # A preempted sample's job has the tokens that it had already drawn.
        # Reserve a page for each growing sequence, so that a new one does not cause a preemption at once.
        spans = [span for group in self._groups.values() for span in group.own.values()]
        taken = Counter({pool: sum(len(span.pages[pool]) < pool.ring for span in spans) for pool in self.cache.pools})
        with_media: dict[Span, Request] = {}
        while self._waiting and len(self._running) < self.max_sequences:
            sequence = self._waiting[0]
            if sequence.done:
                cancelled.append(self._waiting.popleft())
                continue
            ids, key = sequence.request.token_ids, _key(sequence)
            own = np.append(ids[-1], sequence.output.token_ids[:-1])[: len(sequence.output.token_ids)]
            lengths = [len(own) + 1] if key in self._groups else [len(own) + 1, len(ids) - 1]
            if not self._has_room(lengths, taken):
                if self._running:
                    break
                self._make_room(lengths)
            taken.update({pool: sum(map(pool.pages_for, lengths)) for pool in self.cache.pools})
            if key not in self._groups:
                self._groups[key] = _Group(Span(0))
                prompts.append((Span(0), self._groups[key].prompt, ids[:-1]))
            group = self._groups[key]
            group.own[self._waiting.popleft()] = span = Span(len(ids) - 1)
            self._running[sequence] = key
            samples.append((group.prompt, span, own))
            if sequence.request.media:
                with_media[group.prompt] = sequence.request
        self.cache.start_states([span for _, span, _ in prompts])
        while with_media and prompts:  # Encoding one pass at a time bounds the pixels and features in memory.
            count = max(int((np.cumsum([len(job[2]) for job in prompts]) <= _PREFILL_TOKENS).sum()), 1)
            self._fill(*self._encoded(prompts[:count], with_media))
            del prompts[:count]
        self._fill(prompts)
        self.cache.start_states([span for _, span, _ in samples], [prompt for prompt, _, _ in samples])
        self._fill(samples)
        return cancelled

    def _has_room(self, lengths: list[int], taken: Counter[Pool]) -> bool:
        """Return whether new spans of these lengths fit beside the pages that are already reserved."""
        return all(sum(map(pool.pages_for, lengths)) + taken[pool] <= len(pool.free) for pool in self.cache.pools)

    def _make_room(self, lengths: list[int]) -> None:
        """Rebuild the idle KV cache, since earlier requests may have divided its budget in another way."""
        self.cache.clear()
        needed = {pool: sum(map(pool.pages_for, lengths)) for pool in self.cache.pools}
        self.cache.grow([needed], self.page_budget)
        self._grow()
        if not self._has_room(lengths, Counter()):
            raise RunError(
                f"A sequence of {sum(lengths)} tokens does not fit into the rollout's cache of "
                f"{self.page_budget * PAGE}. Raise rollout.memory_fraction, or lower rollout.max_new_tokens."
            )

    def _encoded(self, work: list[_Job], with_media: dict[Span, Request]) -> tuple[list[_Job], Tensor | None]:
        """Return the jobs with marks beside their tokens, and the features of their images."""
        requests = {span: with_media[span] for _, span, _ in work if span in with_media}
        if not (requests and (encoder := self.transformer.encoder)):
            return work, None
        items, marks = encoder.mark([r.token_ids for r in requests.values()], [r.media for r in requests.values()])
        prompts = dict(zip(requests, marks, strict=True))
        marked = []
        for before, span, tokens in work:
            own = text_marks(np.arange(len(tokens)))
            if span in prompts:
                own = prompts[span][:-1]
                span.shift = int(prompts[span][-1, POSITIONS][0]) - len(tokens)
            marked.append((before, span, np.column_stack([own, tokens])))
        return marked, encoder.features(items)

    def _fill(self, work: list[_Job], features: Tensor | None = None) -> None:
        """Prefill the tokens of each span. With `features`, each token has its marks before it."""
        pending = deque(job for job in work if len(job[2]))
        while pending:
            blocks = list[Block]()
            parts = []
            room = self._prefill_tokens
            while pending and (not blocks or len(pending[0][2]) <= room):
                before, span, tokens = pending.popleft()
                count = min(len(tokens), room)
                ahead = None
                if features is not None and self._sees_whole_images:
                    count += int(tokens[count - 1, AHEAD])  # A pass cannot end inside an image.
                    ahead = tokens[:count, AHEAD]
                if count < len(tokens):
                    pending.appendleft((before, span, tokens[count:]))
                parts.append(tokens[:count])
                self.cache.extend(span, count)
                blocks.append(Block(before, [span], count, ahead))
                room -= count
            row = np.concatenate(parts).astype(np.int64)
            device = self.transformer.device
            if features is None:
                self.prefill(to_device(row, device), blocks)
            else:
                self.prefill(to_device(row[:, -1].copy(), device), blocks, MediaInputs.of(row, features))

    def _launch(self) -> tuple[dict[Sequence, int], PendingSamples | None]:
        rows: list[Sequence] = []
        blocks = []
        indices = []
        size = self.decode.rows_per_block
        for group in self._groups.values():
            spans = []
            for sequence, span in group.own.items():
                if _goes_on(sequence, span):
                    rows.append(sequence)
                    spans.append(span)
                    indices.append(span.length)
                    self.cache.extend(span, 1)
            blocks += [Block(group.prompt, spans[start : start + size], 1) for start in range(0, len(spans), size)]
        if not rows:
            return {}, None
        pending_rows = self._pending_rows
        device = self.transformer.device
        last = [
            ~pending_rows[s] if s in pending_rows else (s.output.token_ids or s.request.token_ids)[-1] for s in rows
        ]
        ids = self._pending.continued(last) if self._pending else to_device(np.array(last, np.int64), device)
        logits = self._head.logits(self.decode(ids, blocks))
        samples = sample(logits, [s.sampling for s in rows], [s.request.seed for s in rows], indices, self.compiled)
        return {sequence: row for row, sequence in enumerate(rows)}, PendingSamples(samples)

    def _collect(self) -> list[Sequence]:
        finished = []
        if self._pending:
            ids, logprobs, kept = self._pending.wait()
            for sequence, row in self._pending_rows.items():
                if sequence in self._running:  # Otherwise it stopped while this step was running.
                    if not sequence.done:
                        sequence.append(ids[row], logprobs[row], kept.get(row))
                    if sequence.done:
                        self._leave(sequence)
                        finished.append(sequence)
        self._pending_rows = {}
        self._pending = None
        return finished

    def _leave(self, sequence: Sequence) -> None:
        key = self._running.pop(sequence)
        group = self._groups[key]
        self.cache.release(group.own.pop(sequence))
        if not group.own:
            self.cache.release(self._groups.pop(key).prompt)


def _key(sequence: Sequence) -> bytes:
    request = sequence.request
    return request.token_ids.tobytes() + "".join(f"{each.start} {each.key}" for each in request.media).encode()


def _goes_on(sequence: Sequence, span: Span) -> bool:
    return span.length < sequence.sampling.max_new_tokens
