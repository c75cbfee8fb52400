"""Cuts a prefix tree into stretches without branches, and those into the chunks that a scan computes at once."""

from dataclasses import dataclass

import numpy as np

from rlcore_fsdp.packing import Ints, Tree

CHUNK = 64  # tokens


def parents_of(tree: Tree) -> Ints:
    """Each token's parent, or -1 for a root."""
    parents = np.arange(len(tree)) - 1
    path = np.full(len(tree) + 1, -1)  # path[depth + 1] is the latest token at that depth
    for start, stop in zip(*tree.segments(), strict=True):
        depth = tree.positions[start]
        parents[start] = path[depth]
        path[depth + 1 : depth + 1 + stop - start] = np.arange(start, stop)
    return parents


@dataclass(frozen=True)
class Chunks:
    """Ranges of tokens, in depth-first order. Only a range's last token has children outside it."""

    starts: Ints
    stops: Ints
    parents: Ints  # the range that each goes on from, or -1

    @classmethod
    def of_tokens(cls, parents: Ints, longest: int = CHUNK) -> "Chunks":
        """From each token's parent."""
        tokens = np.arange(len(parents))
        is_cut = (parents != tokens - 1) | (parents < 0)
        is_cut[parents[is_cut] + 1] = True  # a branch needs the state after its parent
        latest_cut = np.maximum.accumulate(tokens * is_cut)
        starts = np.flatnonzero((tokens - latest_cut) % longest == 0)
        return cls(starts, np.append(starts[1:], len(parents)), np.searchsorted(starts, parents[starts], "right") - 1)
