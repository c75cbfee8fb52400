"""Packs sequences into one row as a prefix tree, so that what they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """A prefix tree has its tokens in depth-first order. Token j is i or an ancestor of i if j <= i < ends[j]."""

    ids: Ints
    positions: Ints
    ends: Ints
    ahead: Ints | None = None  # For each token of an image, the number of that image's tokens that follow it.

    @classmethod
    def of_lengths(cls, lengths: Sequence[int]) -> "Tree":
        """Return the tree of sequences that share no prefix, with zeros for their ids."""
        positions = np.concatenate([np.arange(length) for length in lengths])
        return cls(np.zeros_like(positions), positions, np.repeat(np.cumsum(lengths), lengths))

    def __len__(self) -> int:
        return len(self.ids)

    def segments(self) -> tuple[Ints, Ints]:
        """Return the segments' starts and stops. A segment is a chain of parents and children that ends in a leaf."""
        stops = np.flatnonzero(self.ends == np.arange(len(self)) + 1) + 1
        return np.append(0, stops[:-1]), stops

    def parents(self) -> Ints:
        """Return each token's parent, or -1 for a root."""
        parents = np.arange(len(self)) - 1
        path = np.full(len(self) + 1, -1)  # path[depth + 1] is the latest token at that depth
        for start, stop in zip(*self.segments(), strict=True):
            depth = self.positions[start]
            parents[start] = path[depth]
            path[depth + 1 : depth + 1 + stop - start] = np.arange(start, stop)
        return parents

    def latest(self, whole_images: bool) -> Ints:
        """Return the last token that each token attends to."""
        own = np.arange(len(self))
        return own + self.ahead if whole_images and self.ahead is not None else own

    def padded(self, size: int) -> "Tree":
        """Return the tree padded to `size` with tokens that see only themselves. Call it before `ahead` is set."""
        zeros = np.zeros(size - len(self), np.int64)
        ends = np.arange(len(self), size) + 1
        return Tree(np.append(self.ids, zeros), np.append(self.positions, zeros), np.append(self.ends, ends))


def pack(
    sequences: Sequence[NDArray[np.integer]], keys: Sequence[NDArray[np.integer]] | None = None
) -> tuple[Tree, list[Ints]]:
    """Return the prefix tree, and the indices of each sequence's tokens in it.

    Tokens are shared if their `keys` are equal, which default to their ids.
    """
    ids, known, positions, ends = (np.zeros(sum(map(len, sequences)), np.int64) for _ in range(4))
    keys = keys or sequences
    paths: dict[int, Ints] = {}
    size = 0
    path = ids[:0]
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: keys[index].tobytes()):
        sequence, key = sequences[index], keys[index]
        overlap = min(len(path), len(sequence))
        shared = int(np.append(known[path[:overlap]] != key[:overlap], True).argmax())
        new = np.arange(size, size + len(sequence) - shared)
        ids[new] = sequence[shared:]
        known[new] = key[shared:]
        positions[new] = np.arange(shared, len(sequence))
        size += len(new)
        paths[index] = path = np.append(path[:shared], new)
        ends[path] = size
    return Tree(ids[:size], positions[:size], ends[:size]), [paths[index] for index in range(len(sequences))]
