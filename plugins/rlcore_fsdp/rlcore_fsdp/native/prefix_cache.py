"""The prefix cache keeps the spans of finished prompts and samples, so that later requests can start from them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rlcore_fsdp.native.cache import PAGE, Cache, Span
from rlcore_fsdp.native.sequence import TOKEN_BYTES

_PAGE_BYTES = PAGE * TOKEN_BYTES
_CANDIDATES = 8  # Of the prefixes that share a page, this many are tried.


@dataclass(eq=False)
class Prefix:
    """A prefix is the cached tokens of a prompt, and perhaps of one sample after it."""

    key: bytes  # Its tokens, as in Sequence.key.
    prompt: Span
    sample: Span | None
    claims: int = 1  # The number of samples that ended in these tokens, and have not been continued.
    pins: int = 0  # The number of prompts that are about to start from it. It is not evicted before they have.
    wave: int = -1  # While its tokens are still to be computed, this is the round of prefill that does so.
    node: "_Node | None" = None  # While it is in the trie, this is the node of its last whole page.

    @property
    def length(self) -> int:
        """The number of its tokens."""
        return len(self.key) // TOKEN_BYTES

    @property
    def prompt_length(self) -> int:
        """The number of tokens in its prompt."""
        return self.length - (self.sample.length if self.sample else 0)


class Match(NamedTuple):
    """A match says how much of a prompt is in the cache."""

    prefix: Prefix | None
    length: int  # This many tokens can be taken from that prefix.
    shared: int  # This many equal those of some prefix, in whole pages. They may lack their recurrent state.


@dataclass(eq=False, slots=True)
class _Node:
    """A node of the trie stands for one more page of tokens. It exists as long as some prefix holds that page."""

    parent: "_Node | None"
    page: bytes
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    ending: dict[int, dict[bytes, Prefix]] = field(default_factory=dict)  # Prefixes with no more, by what follows it.

    def holders(self) -> Iterator[Prefix]:
        """Yield the prefixes that hold this page, along the oldest branches first."""
        levels = [iter([self])]
        while levels:
            if node := next(levels[-1], None):
                for prefixes in node.ending.values():
                    yield from prefixes.values()
                levels.append(iter(node.children.values()))
            else:
                levels.pop()


class PrefixCache:
    """Finds the longest cached start of a prompt, and evicts the prefix that was used least recently.

    Attention can go on from any page of a prefix. A recurrent state exists only for its end, and so does a sliding
    window that has wrapped around.
    """

    def __init__(self, cache: Cache, is_on: bool) -> None:
        self._cache = cache
        self._is_on = is_on
        self._root = _Node(None, b"")
        self._by_use: OrderedDict[bytes, Prefix] = OrderedDict()
        self._longest_to_cut = 0 if cache.states.tensors else min(pool.ring for pool in cache.pools) * PAGE

    def find(self, key: bytes) -> Match:
        """Return the longest match of these tokens, and count its prefix as used."""
        nodes = [self._root]
        for page in _pages(key):
            if not (child := nodes[-1].children.get(page)):
                break
            nodes.append(child)
        shared = (len(nodes) - 1) * PAGE
        for depth in reversed(range(len(nodes))):
            node = nodes[depth]
            rest = key[depth * _PAGE_BYTES : (depth + 1) * _PAGE_BYTES]
            ending = (node.ending[size].get(rest[:size]) for size in sorted(node.ending, reverse=True))
            if prefix := next(filter(None, ending), None):
                self._by_use.move_to_end(prefix.key)
                return Match(prefix, prefix.length, shared)
            can_cut = 0 < depth * PAGE <= self._longest_to_cut
            for prefix in itertools.islice(node.holders(), _CANDIDATES if can_cut else 0):
                if prefix.length <= self._longest_to_cut:
                    self._by_use.move_to_end(prefix.key)
                    return Match(prefix, depth * PAGE, shared)
        return Match(None, 0, shared)

    def add(self, key: bytes, prompt: Span, sample: Span | None = None, after: bytes = b"") -> Prefix:
        """Keep the spans that hold these tokens, unless others already do.

        `after` is a key with which this one begins. If that is cached, its pages need not be looked up again.
        """
        if not self._is_on:
            return Prefix(key, prompt, sample)
        if known := self._by_use.get(key):
            known.claims += 1
            self._by_use.move_to_end(key)
            return known
        earlier = self._by_use.get(after)
        node = (earlier and earlier.node) or self._root
        for page in _pages(key, len(after) if earlier else 0):
            if page not in node.children:
                node.children[page] = _Node(node, page)
            node = node.children[page]
        prefix = self._by_use[key] = Prefix(key, prompt, sample, node=node)
        rest = _after_pages(key)
        node.ending.setdefault(len(rest), {})[rest] = prefix
        for span in filter(None, (prompt, sample)):
            span.users += 1
        return prefix

    def continued(self, prefix: Prefix) -> None:
        """Drop an episode's earlier turn, since the prompt of its next one now holds the same tokens."""
        prefix.claims -= 1
        if prefix.claims <= 0:
            for each in (prefix, self._by_use.get(prefix.key[: prefix.prompt_length * TOKEN_BYTES])):
                if each and not each.pins and self._by_use.get(each.key) is each:
                    self._remove(each)

    def evict(self) -> bool:
        """Drop the least recently used prefix, and return whether there was one."""
        if oldest := next((prefix for prefix in self._by_use.values() if not prefix.pins), None):
            self._remove(oldest)
        return oldest is not None

    def clear(self) -> None:
        """Drop every prefix."""
        for prefix in list(self._by_use.values()):
            self._remove(prefix)

    def _remove(self, prefix: Prefix) -> None:
        del self._by_use[prefix.key]
        rest = _after_pages(prefix.key)
        node = prefix.node
        assert node
        del node.ending[len(rest)][rest]
        if not node.ending[len(rest)]:
            del node.ending[len(rest)]
        while node.parent and not (node.children or node.ending):
            del node.parent.children[node.page]
            node = node.parent
        for span in filter(None, (prefix.prompt, prefix.sample)):
            self._cache.release(span)


def _pages(key: bytes, known: int = 0) -> list[bytes]:
    """Return the key's whole pages, but for those that lie within its first `known` bytes."""
    first = known // _PAGE_BYTES * _PAGE_BYTES
    return [key[end - _PAGE_BYTES : end] for end in range(first + _PAGE_BYTES, len(key) + 1, _PAGE_BYTES)]


def _after_pages(key: bytes) -> bytes:
    return key[len(key) // _PAGE_BYTES * _PAGE_BYTES :]
