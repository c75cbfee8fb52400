"""Continuous batching: each step admits what fits, decodes a token for every sequence, and lets finished ones go."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from rlcore import RunError
from rlcore.batches import to_device
from rlcore_fsdp.native.cache import PAGE, Cache, Pool, Span
from rlcore_fsdp.native.cached_pass import Block
from rlcore_fsdp.native.prefill import Job, Prefiller
from rlcore_fsdp.native.prefix_cache import PrefixCache
from rlcore_fsdp.native.prompts import Prompts
from rlcore_fsdp.native.runner import Decoder, PendingSamples, TorchRunner
from rlcore_fsdp.native.sampling import Chooser, sample
from rlcore_fsdp.native.sequence import Sequence
from rlcore_fsdp.transformer import Transformer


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
    chooser: Chooser
    caches_prefixes: bool

    def __post_init__(self) -> None:
        self._waiting: deque[Sequence] = deque()
        self._groups: dict[bytes, _Group] = {}
        self._running: dict[Sequence, None] = {}  # They are ordered oldest first.
        self._pending_rows: dict[Sequence, int] = {}  # Each sequence has its row in the pending samples.
        self._pending: PendingSamples | None = None
        self._head = self.transformer.head
        # An accelerator runs a step while the CPU handles the previous step's samples.
        self._runs_ahead = self.transformer.device.type != "cpu"
        self.prefixes = PrefixCache(self.cache, self.caches_prefixes)
        self._prefiller = Prefiller(self.transformer, self.cache, self.prefill)
        self._prompts = Prompts(self.cache, self.prefixes, self._prefiller)
        self.cached_tokens = 0  # So many of the requests' tokens have not had to be computed.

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
            self._leave(youngest, keeps_sample=False)
            self._waiting.appendleft(youngest)
        finished += self._admit()
        rows, pending = self._launch()
        finished += self._collect()
        self._pending_rows = rows
        self._pending = pending
        return finished if self._runs_ahead else finished + self._collect()

    def abort(self) -> list[Sequence]:
        """Remove and return every running and waiting sequence."""
        ended = [*self._collect(), *self._running, *self._waiting]
        for sequence in list(self._running):
            self._leave(sequence)
        self._waiting.clear()
        return ended

    def release_memory(self) -> None:
        """Free the KV cache."""
        self.prefixes.clear()
        self.cache.clear()

    def drop_prefixes(self) -> None:
        """Forget all that earlier requests have left in the KV cache."""
        self.prefixes.clear()

    def weights_moved(self) -> None:
        """Forget the CUDA graphs, which hold the weights' earlier addresses."""
        self.decode.drop_graphs()

    def _grow(self) -> None:
        everyone = [*self._running, *self._waiting]
        prompts = {sequence.key: len(sequence.request.token_ids) - 1 for sequence in everyone}
        longest_prompts = sorted(prompts.values())[-self.max_sequences :]
        longest_samples = sorted(sequence.sampling.max_new_tokens for sequence in everyone)[-self.max_sequences :]

        one = self._pages_for(longest_prompts[-1:] + longest_samples[-1:])
        # Most samples end early. So that many can run, the states and windows that each needs anyway come first.
        likely = self._pages_for(longest_prompts + [-(-length // 4) for length in longest_samples])
        worst_case = self._pages_for(longest_prompts + longest_samples)
        # Growing by half at a time keeps reallocations rare.
        ahead = {pool: pool.size * 3 // 2 * (count > pool.size) for pool, count in worst_case.items()}
        self.cache.grow([one, likely, worst_case, ahead], self.page_budget)

    def _lacks_pages(self) -> bool:
        """Return whether a pool lacks pages for the next token of every running sequence."""
        for pool in self.cache.token_pools:
            if len(pool.free) < len(self._running):
                pairs = (pair for group in self._groups.values() for pair in group.own.items())
                growing = [span for sequence, span in pairs if _goes_on(sequence, span) and span.length % PAGE == 0]
                if not self._reserve(Counter({pool: sum(len(span.pages[pool]) < pool.ring for span in growing)})):
                    return True
        return False

    def _admit(self) -> list[Sequence]:
        """Prefill the waiting sequences that fit, and return those that were cancelled while they waited."""
        if not self._waiting or len(self._running) >= self.max_sequences:
            return []
        cancelled: list[Sequence] = []
        samples: list[Job] = []  # A preempted sample's job has the tokens that it had already drawn.
        # Reserve a page for each growing sequence, so that a new one does not cause a preemption at once.
        spans = [span for group in self._groups.values() for span in group.own.values()]
        taken = Counter({pool: sum(len(span.pages[pool]) < pool.ring for span in spans) for pool in self.cache.pools})
        while self._waiting and len(self._running) < self.max_sequences:
            sequence = self._waiting[0]
            if sequence.done:
                cancelled.append(self._waiting.popleft())
                continue
            ids = sequence.request.token_ids
            # A preempted sample recomputes its own tokens up to the latest, which is decoded next. A new one has none.
            own = np.array([ids[-1], *sequence.output.token_ids][:-1], np.int64)
            if not self._join_group(sequence, len(own) + 1, taken):
                if self._running:
                    break
                self._make_room([len(own) + 1, len(ids) - 1])
                continue
            group = self._groups[sequence.key]
            group.own[self._waiting.popleft()] = span = Span(len(ids) - 1)
            self._running[sequence] = None
            samples.append((group.prompt, span, own))
        self._prompts.compute()
        self.cache.start_states([span for _, span, _ in samples], [prompt for prompt, _, _ in samples])
        self._prefiller.fill(samples)
        return cancelled

    def _join_group(self, sequence: Sequence, own_tokens: int, taken: Counter[Pool]) -> bool:
        """Reserve the sequence's pages in `taken`, and start its group if it is the first. Return whether it fits."""
        plan = None if sequence.key in self._groups else self._prompts.plan(sequence)
        needed = self._pages_for([own_tokens]) + (plan.pages if plan else Counter())
        if not self._reserve(taken + needed):
            if plan:
                self._prompts.cancel(plan)
            return False
        taken.update(needed)
        if plan:
            self._groups[sequence.key] = _Group(self._prompts.accept(plan))
        if not sequence.was_admitted:
            self.cached_tokens += plan.cached if plan else len(sequence.request.token_ids) - 1
        sequence.was_admitted = True
        return True

    def _pages_for(self, lengths: list[int]) -> Counter[Pool]:
        return Counter({pool: sum(map(pool.pages_for, lengths)) for pool in self.cache.pools})

    def _reserve(self, needed: Counter[Pool]) -> bool:
        """Return whether that many pages are free, after growing the pools or evicting prefixes if need be."""
        lacking = {pool: max(needed[pool] - len(pool.free), 0) for pool in self.cache.pools}
        # Prefixes are worth more memory only in a run that reuses them.
        if any(lacking.values()) and self._prompts.has_hit:
            goal = {pool: max(pool.size + count, pool.size * 3 // 2) * bool(count) for pool, count in lacking.items()}
            if (states := self.cache.states) in goal:  # A pool never shrinks, so leave room for longer contexts.
                goal[states] = min(goal[states], self.page_budget * self.cache.page_bytes // (2 * states.page_bytes))
            self.cache.grow([goal], self.page_budget)
        while any(count > len(pool.free) for pool, count in needed.items()):
            if not self.prefixes.evict():
                return False
        return True

    def _make_room(self, lengths: list[int]) -> None:
        """Rebuild the idle KV cache, since earlier requests may have divided its budget in another way."""
        self.release_memory()
        needed = self._pages_for(lengths)
        self.cache.grow([needed], self.page_budget)
        self._grow()
        if not self._reserve(needed):
            raise RunError(
                f"A sequence of {sum(lengths)} tokens does not fit into the rollout's cache of "
                f"{self.page_budget * PAGE}. Raise rollout.memory_fraction, or lower rollout.max_new_tokens."
            )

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
        samples = sample(logits, [s.sampling for s in rows], [s.request.seed for s in rows], indices, self.chooser)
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

    def _leave(self, sequence: Sequence, keeps_sample: bool = True) -> None:
        del self._running[sequence]
        group = self._groups[sequence.key]
        span = group.own.pop(sequence)
        if keeps_sample and span.length and (key := sequence.key_with(span.length)):
            self.prefixes.add(key, group.prompt, span, after=sequence.key)
        self.cache.release(span)
        if not group.own:
            self.cache.release(self._groups.pop(sequence.key).prompt)


def _goes_on(sequence: Sequence, span: Span) -> bool:
    return span.length < sequence.sampling.max_new_tokens
