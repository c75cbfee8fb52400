"""Assigns sequences to data-parallel ranks and micro-batches, from their lengths alone."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

_PIECES_PER_RANK = 16  # More pieces balance the ranks better, but repeat a shared prefix more often.

Cost = Callable[[int, int], float]  # Returns the cost of a sequence's tokens from the first position up to the second.


@dataclass(slots=True)
class _Pile:
    tokens: int = 0
    cost: float = 0.0
    sequences: list[int] = field(default_factory=list)

    def add(self, other: "_Pile") -> None:
        self.tokens += other.tokens
        self.cost += other.cost
        self.sequences += other.sequences


def plan(
    lengths: Sequence[int],
    prefixes: Sequence[int],
    groups: Sequence[int],
    ranks: int,
    budget: int,
    cost: Cost,
    whole_groups: bool = False,
    overlaps: Sequence[int] = (),
) -> list[list[list[int]]]:
    """Return the indices of sequences by rank and micro-batch. All ranks get equally many micro-batches.

    Neighbours in a group stay together where they can, and their prefix then counts once toward `budget`.
    So does a sequence's overlap with the one before it.
    A sequence above the budget gets a micro-batch of its own, as a group does under `whole_groups`.
    """
    fine = budget if ranks == 1 else (sum(lengths) - sum(prefixes)) // (ranks * _PIECES_PER_RANK)
    pieces: list[_Pile] = []
    for index, (length, prefix) in enumerate(zip(lengths, prefixes, strict=True)):
        joins = index and prefix and (groups[index], prefix) == (groups[index - 1], prefixes[index - 1])
        # A piece may grow to twice its prefix in any case, since a cut would cost more than it gains.
        if overlaps and index and overlaps[index] > prefix and pieces[-1].tokens + length - overlaps[index] <= budget:
            prefix = overlaps[index]
        elif whole_groups and index and groups[index] == groups[index - 1]:
            prefix = prefix if joins else 0
        elif not joins or pieces[-1].tokens + length - prefix > min(budget, prefix + max(fine, prefix)):
            pieces.append(_Pile(prefix, cost(0, prefix)))
        pieces[-1].add(_Pile(length - prefix, cost(prefix, length), [index]))
    pieces.sort(key=lambda piece: -piece.cost)

    shares = _spread(pieces, ranks)
    tight = [_first_fit(share, budget) for share in shares]
    count = max(map(len, tight))
    plans = []
    for share, fallback in zip(shares, tight, strict=True):
        even = _spread(share, count)  # Sharded ranks wait for each other in every micro-batch.
        fits = all(len(part) < 2 or sum(piece.tokens for piece in part) <= budget for part in even)
        parts = even if fits else fallback + [[]] * (count - len(fallback))
        plans.append([sorted(index for piece in part for index in piece.sequences) for part in parts])
    return plans


def _spread(pieces: list[_Pile], count: int) -> list[list[_Pile]]:
    """Give each piece, costliest first, to the part with the lowest cost so far."""
    parts: list[list[_Pile]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for piece in pieces:
        load, index = loads[0]
        heapq.heapreplace(loads, (load + piece.cost, index))
        parts[index].append(piece)
    return parts


def _first_fit(pieces: list[_Pile], budget: int) -> list[list[_Pile]]:
    parts: list[list[_Pile]] = []
    sizes: list[int] = []
    for piece in pieces:
        index = next((index for index, size in enumerate(sizes) if size + piece.tokens <= budget), len(parts))
        if index == len(parts):
            parts.append([])
            sizes.append(0)
        parts[index].append(piece)
        sizes[index] += piece.tokens
    return parts
