"""Cuts a prefix tree into stretches without branches, and those into the chunks that a scan computes at once."""

from dataclasses import dataclass

import numpy as np

from rlcore_fsdp.packing import Ints

CHUNK = 64  # tokens


@dataclass(frozen=True)
class Chunks:
    """Chunks are ranges of tokens in depth-first order. Only a range's last token has children outside it."""

    starts: Ints
    stops: Ints
    parents: Ints  # The range that each one continues, or -1.

    @classmethod
    def of_tokens(cls, parents: Ints, longest: int = CHUNK) -> "Chunks":
        """Cut a tree, given as each token's parent, into chunks of at most `longest` tokens."""
        tokens = np.arange(len(parents))
        is_cut = (parents != tokens - 1) | (parents < 0)
        is_cut[parents[is_cut] + 1] = True  # a branch needs the state after its parent
        latest_cut = np.maximum.accumulate(tokens * is_cut)
        starts = np.flatnonzero((tokens - latest_cut) % longest == 0)
        return cls(starts, np.append(starts[1:], len(parents)), np.searchsorted(starts, parents[starts], "right") - 1)
