"""Deals sequences to data-parallel ranks and micro-batches, from their lengths alone."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

_PIECES_PER_RANK = 8  # the finer the pieces, the better the balance, and the more often a prefix is repeated


@dataclass
class _Piece:
    tokens: int = 0
    sequences: list[int] = field(default_factory=list)


def plan(
    lengths: Sequence[int], prefixes: Sequence[int], groups: Sequence[int], ranks: int, budget: int
) -> list[list[list[int]]]:
    """Indices of sequences by rank and micro-batch. Every rank has as many micro-batches as the others.

    Neighbours in a group stay together where they can, and their prefix then counts once toward `budget`.
    A sequence above the budget gets a micro-batch of its own.
    """
    limit = budget if ranks == 1 else min(budget, sum(lengths) // (ranks * _PIECES_PER_RANK))
    pieces: list[_Piece] = []
    for index, (length, prefix) in enumerate(zip(lengths, prefixes, strict=True)):
        joins = index and prefix and (groups[index], prefix) == (groups[index - 1], prefixes[index - 1])
        if not joins or pieces[-1].tokens + length - prefix > limit:
            pieces.append(_Piece(prefix))
        pieces[-1].tokens += length - prefix
        pieces[-1].sequences.append(index)

    shares: list[list[_Piece]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + piece.tokens, rank))
        shares[rank].append(piece)

    plans = [_first_fit(share, budget) for share in shares]
    count = max(map(len, plans))
    return [batches + [[] for _ in range(count - len(batches))] for batches in plans]


def _first_fit(pieces: list[_Piece], budget: int) -> list[list[int]]:
    bins: list[_Piece] = []
    for piece in pieces:
        room = next((room for room in bins if room.tokens + piece.tokens <= budget), None)
        if room is None:
            bins.append(room := _Piece())
        room.tokens += piece.tokens
        room.sequences += piece.sequences
    return [sorted(room.sequences) for room in bins]
