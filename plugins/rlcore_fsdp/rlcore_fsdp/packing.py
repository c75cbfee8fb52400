"""Packs sequences into one row as a prefix tree, so that what they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order. Token j is token i or one of its ancestors where j <= i < ends[j]."""

    ids: Ints
    positions: Ints
    ends: Ints
    ahead: Ints | None = None  # for each token of an image, how many more of that image's follow it

    @classmethod
    def of_lengths(cls, lengths: Sequence[int]) -> "Tree":
        """Of sequences that share nothing, without their ids."""
        positions = np.concatenate([np.arange(length) for length in lengths])
        return cls(np.zeros_like(positions), positions, np.repeat(np.cumsum(lengths), lengths))

    def __len__(self) -> int:
        return len(self.ids)

    def segments(self) -> tuple[Ints, Ints]:
        """Their starts and stops. Each token of a segment is the parent of the next, and its last is a leaf."""
        stops = np.flatnonzero(self.ends == np.arange(len(self)) + 1) + 1
        return np.append(0, stops[:-1]), stops

    def parents(self) -> Ints:
        """Each token's parent, or -1 for a root."""
        parents = np.arange(len(self)) - 1
        path = np.full(len(self) + 1, -1)  # path[depth + 1] is the latest token at that depth
        for start, stop in zip(*self.segments(), strict=True):
            depth = self.positions[start]
            parents[start] = path[depth]
            path[depth + 1 : depth + 1 + stop - start] = np.arange(start, stop)
        return parents

    def latest(self, whole_images: bool) -> Ints:
        """The last token that each one attends to."""
        own = np.arange(len(self))
        return own + self.ahead if whole_images and self.ahead is not None else own

    def padded(self, size: int) -> "Tree":
        """With more tokens, each of which sees only itself. It is called before `ahead` is set."""
        zeros = np.zeros(size - len(self), np.int64)
        ends = np.arange(len(self), size) + 1
        return Tree(np.append(self.ids, zeros), np.append(self.positions, zeros), np.append(self.ends, ends))


def pack(
    sequences: Sequence[NDArray[np.integer]], keys: Sequence[NDArray[np.integer]] | None = None
) -> tuple[Tree, list[Ints]]:
    """The tree, and where each sequence's tokens are in it. Tokens are alike if their `keys` are, or else their ids."""
    ids, known, positions, ends = (np.zeros(sum(map(len, sequences)), np.int64) for _ in range(4))
    keys = keys or sequences
    paths: dict[int, Ints] = {}
    size, path = 0, ids[:0]
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: keys[index].tobytes()):
        sequence, key = sequences[index], keys[index]
        overlap = min(len(path), len(sequence))
        shared = int(np.append(known[path[:overlap]] != key[:overlap], True).argmax())
        new = np.arange(size, size + len(sequence) - shared)
        ids[new], known[new], positions[new] = sequence[shared:], key[shared:], np.arange(shared, len(sequence))
        size += len(new)
        paths[index] = path = np.append(path[:shared], new)
        ends[path] = size
    return Tree(ids[:size], positions[:size], ends[:size]), [paths[index] for index in range(len(sequences))]
