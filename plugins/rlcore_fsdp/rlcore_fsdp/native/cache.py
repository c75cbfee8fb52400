"""The paged KV cache holds keys and values, and also the state of recurrent layers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.attention import Window
from rlcore_fsdp.transformer import Transformer

PAGE = 64  # The number of tokens in a page.


@dataclass(eq=False)
class Span:
    """A span is the cached tokens of a prompt, or those of one sample after its prompt."""

    start: int  # The position of its first token.
    length: int = 0
    pages: dict["Pool", list[int]] = field(default_factory=lambda: defaultdict(list))
    shift: int = 0  # The offset of RoPE positions after a prompt, since an image can take fewer positions than tokens.
    users: int = 1  # The number of groups, samples and prefixes that hold it.


TokenRange = tuple[Span, int, int]  # A span, and the start and stop of some of its tokens.


class Branch(NamedTuple):
    """An empty span that is to start with the first tokens of a prompt, and then perhaps those of its sample."""

    span: Span
    length: int
    prompt: Span
    sample: Span | None


def pages_for(tokens: int) -> int:
    """Return the number of pages that this many tokens fill, rounded up."""
    return -(-tokens // PAGE)


def _joined_aranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `arange(first, first + count)` for each pair, concatenated."""
    before = counts.cumsum() - counts
    return np.repeat(firsts - before, counts) + np.arange(counts.sum())


class Pool:
    """A pool holds the pages of layers that keep the same tokens. Page 0 takes the writes of padding rows."""

    def __init__(self, window: Window | None, is_fp8: bool = False) -> None:
        self.is_fp8 = is_fp8
        self.window = window  # This is None for recurrent state, of which a span has one page.
        # With a sliding window, a span's pages are a ring buffer: new tokens overwrite those outside the window.
        self.ring = 1 if window is None else pages_for(window.size or 2**30)
        self.shares = window is not None and not window.size  # A full page never changes, so spans can share it.
        self.tensors: list[Tensor] = []  # Each tensor has a row for each page.
        self.page_bytes = 0  # One page takes this many, over all the pool's layers.
        self.size = 0
        self.free: list[int] = []
        self.references = [0]  # For each page, the number of spans that hold it.

    @property
    def ring_if_any(self) -> int | None:
        """The number of pages in a ring, or None if attention has no window. Kernels are simpler without one."""
        return None if self.shares else self.ring

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that a span of this length holds in this pool."""
        return 1 if self.window is None else min(pages_for(tokens), self.ring)

    def slots(self, token_ranges: Iterable[TokenRange]) -> np.ndarray:
        """Return the rows of the tokens in these ranges, in tensors whose pages are flattened."""
        firsts = []
        counts = []
        for span, start, stop in token_ranges:
            while start < stop:
                page, offset = divmod(start, PAGE)
                firsts.append(span.pages[self][page % self.ring] * PAGE + offset)
                counts.append(min(PAGE - offset, stop - start))
                start += counts[-1]
        return _joined_aranges(np.array(firsts, np.int64), np.array(counts, np.int64))

    def take(self) -> int:
        """Allocate a free page."""
        page = self.free.pop()
        self.references[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        """Count one more holder of the pages, and return them."""
        for page in pages:
            self.references[page] += 1
        return pages

    def give_back(self, pages: list[int]) -> None:
        """Count one holder less of the pages, and free those that have none left."""
        for page in reversed(pages):
            self.references[page] -= 1
            if not self.references[page]:
                self.free.append(page)

    def resize(self, size: int) -> None:
        """Grow to `size` pages, or drop them all for a size of 0."""
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(size + 1, *old.shape[1:])
            self.tensors[index][: len(old)] = old[: size + 1]
        self.free = [*range(size, self.size, -1), *self.free] if size else []
        self.references = self.references + [0] * (size - self.size) if size else [0]
        self.size = size


@dataclass(eq=False)
class Entry:
    """An entry is one layer's tensors in a pool: keys and values, or a recurrent state.

    Keys and values are [pages, PAGE, heads, size]. In FP8, they are followed by scales of [pages, heads, 2, PAGE],
    so that a kernel reads one head's scales for a page from consecutive bytes. A recurrent state that the Triton
    kernels decode is followed by its deferred updates, which recurrent/step_kernels.py describes.
    """

    pool: Pool
    place: slice  # Its range among the pool's tensors.
    distances: Tensor  # The byte offsets of those tensors from the cache's anchor.
    readers: int = 1  # The number of layers that attend to it.

    @property
    def tensors(self) -> list[Tensor]:
        """The entry's current tensors, which are replaced whenever the pool grows."""
        return self.pool.tensors[self.place]

    def read(self, slots: Tensor) -> list[Tensor]:
        """Return the stored keys, values and any scales of the tokens in these slots, each [tokens, heads, size]."""
        keys, values, *scales = self.tensors
        stored = [pages.flatten(0, 1).index_select(0, slots) for pages in (keys, values)]
        return stored + [pages[slots // PAGE, :, :, slots % PAGE] for pages in scales]

    def write(self, slots: Tensor, stored: Sequence[Tensor]) -> None:
        """Put tokens into these slots, in the form in which `read` returns them."""
        keys, values, *scales = self.tensors
        keys.flatten(0, 1).index_copy_(0, slots, stored[0])
        values.flatten(0, 1).index_copy_(0, slots, stored[1])
        if scales:
            scales[0][slots // PAGE, :, :, slots % PAGE] = stored[2]


class Cache:
    """The KV cache of a model. It grows on demand, and holds memory only while it is in use."""

    def __init__(self, transformer: Transformer, is_fp8: bool = False, defers_updates: bool = False) -> None:
        needs = transformer.needs
        dtype = transformer.dtype
        # Kernels find each tensor by its offset from `anchor`, so a CUDA graph stays valid when the pools grow.
        self.anchor = torch.zeros(16, dtype=dtype, device=transformer.device)
        # An entry has up to three tensors. A fourth column keeps every row aligned, so all layers share one kernel.
        self._distances = self.anchor.new_zeros(len(needs.attentions + needs.convolutions + needs.scans), 4).long()
        self._entries: list[Entry] = []
        by_window = {shape.window: Pool(shape.window, is_fp8) for shape in needs.attentions}
        self.token_pools = list(by_window.values())
        self.states = Pool(None)
        self.pools = [*self.token_pools, self.states] if needs.has_state else self.token_pools

        self.attentions: list[Entry] = []
        for index, shape in enumerate(needs.attentions):
            if shape.source < index:
                self.attentions.append(self.attentions[shape.source])
                self.attentions[-1].readers += 1
            else:
                stored = torch.uint8 if is_fp8 else dtype
                pages = [(stored, (PAGE, shape.key_heads, size)) for size in (shape.key_size, shape.value_size)]
                if is_fp8:
                    pages.append((torch.float32, (shape.key_heads, 2, PAGE)))
                self.attentions.append(self._add(by_window[shape.window], *pages))
        self.convolutions = [self._add(self.states, (dtype, (s.width - 1, s.channels))) for s in needs.convolutions]
        self.scans = []
        for scan in needs.scans:
            pages = [(torch.float32, (scan.heads, scan.key_size, scan.value_size))]
            if defers_updates:
                pages.append((torch.float32, scan.deferred_updates))
            self.scans.append(self._add(self.states, *pages))

    @property
    def page_bytes(self) -> int:
        """The bytes of one page in every pool, which is the unit of the cache's budget."""
        return sum(pool.page_bytes for pool in self.pools)

    def clear(self) -> None:
        """Free the memory of every pool."""
        for pool in self.pools:
            pool.resize(0)

    def grow(self, goals: Sequence[dict[Pool, int]], page_budget: int) -> None:
        """Grow the pools to each goal in turn.

        Where the budget ends, every pool gets the same share of what it lacks.
        """
        room = page_budget * self.page_bytes - sum(pool.size * pool.page_bytes for pool in self.pools)
        sizes = {pool: pool.size for pool in self.pools}
        for goal in goals:
            lacking = {pool: max(goal[pool] - sizes[pool], 0) for pool in self.pools}
            share = min(room / max(sum(count * pool.page_bytes for pool, count in lacking.items()), 1), 1)
            for pool, count in lacking.items():
                added = max(math.floor(share * count + 1e-6), 0)
                sizes[pool] += added
                room -= added * pool.page_bytes
        growing = [pool for pool in self.pools if sizes[pool] > pool.size]
        for pool in growing:
            pool.resize(sizes[pool])
        if growing:
            distances = np.zeros(self._distances.shape, np.int64)
            for row, entry in enumerate(self._entries):
                for column, tensor in enumerate(entry.tensors):
                    distances[row, column] = tensor.data_ptr() - self.anchor.data_ptr()
            self._distances.copy_(torch.from_numpy(distances))

    def extend(self, span: Span, tokens: int) -> None:
        """Lengthen a span by this many tokens, and allocate the pages that they need."""
        had = span.length
        span.length += tokens
        if (had - 1) // PAGE == (span.length - 1) // PAGE:  # Most decoded tokens need no new page.
            return
        for pool in self.token_pools:
            while len(span.pages[pool]) < pool.pages_for(span.length):
                span.pages[pool].append(pool.take())

    def branch(self, branches: Sequence[Branch]) -> None:
        """Fill spans from cached ones. Full pages of a prompt are shared, and all else is copied."""
        if not branches:
            return
        self.start_states([b.span for b in branches], [b.sample or b.prompt for b in branches])
        for pool in self.token_pools:
            sources: list[TokenRange] = []
            targets: list[TokenRange] = []
            for span, length, prompt, sample in branches:
                shared = min(length, prompt.length) // PAGE * pool.shares
                span.pages[pool] = pool.share(prompt.pages[pool][:shared])
                span.pages[pool] += [pool.take() for _ in range(pool.pages_for(length) - shared)]
                start = max(shared * PAGE, length - pool.ring * PAGE)
                targets.append((span, start, length))
                sources.append((prompt, start, min(length, prompt.length)))
                if sample:
                    sources.append((sample, max(start - prompt.length, 0), length - prompt.length))
            source, target = (to_device(pool.slots(each), self.anchor.device) for each in (sources, targets))
            for entry in self._entries:
                if entry.pool is pool:
                    entry.write(target, entry.read(source))
        for each in branches:
            each.span.length = each.length

    def start_states(self, spans: Sequence[Span], parents: Sequence[Span] | None = None) -> None:
        """Give each span a recurrent state: a copy of its parent's, or else zeros."""
        if not (self.states.tensors and spans):
            return
        for span in spans:
            span.pages[self.states].append(self.states.take())
        targets = to_device(self.state_slots(spans), self.anchor.device)
        sources = to_device(self.state_slots(parents), self.anchor.device) if parents else None
        for tensor in self.states.tensors:
            if sources is None:
                tensor.index_fill_(0, targets, 0)
            else:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def state_slots(self, spans: Sequence[Span]) -> np.ndarray:
        """Return the page that holds each span's recurrent state."""
        return np.array([span.pages[self.states][0] for span in spans], np.int64)

    def release(self, span: Span) -> None:
        """Count one user less of a span. After the last, return its pages to their pools."""
        span.users -= 1
        if not span.users:
            for pool, pages in span.pages.items():
                pool.give_back(pages)
            span.pages.clear()

    def _add(self, pool: Pool, *pages: tuple[torch.dtype, tuple[int, ...]]) -> Entry:
        """Add an entry, given the dtype and the shape of one page for each of its tensors."""
        place = slice(len(pool.tensors), len(pool.tensors) + len(pages))
        pool.tensors += [self.anchor.new_zeros(1, *shape, dtype=dtype) for dtype, shape in pages]
        pool.page_bytes = sum(tensor.nbytes for tensor in pool.tensors)
        self._entries.append(Entry(pool, place, self._distances[len(self._entries)]))
        return self._entries[-1]
