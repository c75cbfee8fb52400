"""Implements the convolution and the scan of recurrent layers in plain torch, for any device.

The scan keeps a state S [K, V] for each value head, which it updates at every token:

    S = exp(log_decay) * S
    u = v                      without betas (Mamba 2; Dao and Gu, 2024)
    u = beta * (v - S^T k)     with betas (the gated delta rule; Yang et al., 2024)
    S = S + k u^T
    out = S^T q

Within a chunk, these steps are matrix products and one triangular system.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.packing import Ints, Tree
from rlcore_fsdp.recurrent.chunks import Chunks


class PlainRecurrence:
    """Runs recurrent layers for training. Every token follows its parent in the tree, and a root starts from zeros."""

    compiles = False

    def __init__(self, tree: Tree, device: torch.device) -> None:
        parents = tree.parents()
        self._parents = to_device(parents + 1, device)
        self._levels = _Levels(Chunks.of_tokens(parents), device)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve along the tree. `inputs` is [T, C], and `weight` is [C, W] with the token's own tap last."""
        taps = weight.float().unbind(1)
        ancestors = inputs.float()
        out = ancestors * taps[-1]
        for tap in reversed(taps[:-1]):
            ancestors = _rows_or_zeros(ancestors, self._parents)
            out = out + ancestors * tap
        return out.to(inputs.dtype)

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
        """Scan along the tree.

        Queries and keys are [T, Hk, K], values and the result [T, H, V], and the rest [T, H].
        """
        zeros = log_decays.new_zeros(1, values.shape[1], keys.shape[2], values.shape[2])
        return self._levels.scan(zeros, queries, keys, values, log_decays, betas)[0]


class PlainCachedRecurrence:
    """Runs recurrent layers for sampling. Run i has lengths[i] tokens, and reads and updates pool[slots[i]]."""

    def __init__(self, slots: np.ndarray, lengths: np.ndarray, device: torch.device) -> None:
        self.slots = to_device(slots.astype(np.int64), device)
        self._lengths = lengths.astype(np.int64)
        self._levels: _Levels | None = None
        if (lengths > 1).any():
            self._levels = _Levels(Chunks.of_tokens(Tree.of_lengths(lengths.tolist()).parents()), device)

    def convolve(self, pool: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve each run after its cached inputs. `pool` is [slots, W - 1, C], with the oldest input first."""
        earlier = pool.index_select(0, self.slots)
        if self._levels is None:
            windows = torch.cat([earlier, inputs[:, None]], 1)
            pool.index_copy_(0, self.slots, windows[:, 1:])
            return (windows.float() * weight.T.float()).sum(1).to(inputs.dtype)
        # In `joined`, each run's earlier inputs stand just before its new ones.
        kept = pool.shape[1]
        runs = inputs.split(self._lengths.tolist())
        joined = torch.cat([part for pair in zip(earlier, runs, strict=True) for part in pair])
        latest = np.cumsum(self._lengths + kept)[:, None] + np.arange(-kept, 0)
        pool.index_copy_(0, self.slots, F.embedding(to_device(latest, pool.device), joined))
        windows_at = np.arange(len(inputs)) + kept * np.repeat(np.arange(len(runs)), self._lengths)
        out = torch.zeros(len(joined) - kept, inputs.shape[1], dtype=torch.float32, device=pool.device)
        for index, tap in enumerate(weight.float().unbind(1)):
            out.addcmul_(joined[index : index + len(out)], tap)
        return out.index_select(0, to_device(windows_at, pool.device)).to(inputs.dtype)

    def scan(
        self, pool: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None
    ) -> Tensor:
        """Scan each run from its cached state. `pool` is [slots, H, K, V] in fp32."""
        states = pool.index_select(0, self.slots)
        if self._levels is None:
            out = _step(states, queries, keys, values, log_decays, betas)
            pool.index_copy_(0, self.slots, states)
            return out
        out, levels = self._levels.scan(states, queries, keys, values, log_decays, betas)
        slots = self.slots
        for parents, states in zip(self._levels.parents, levels, strict=True):
            slots = slots.index_select(0, parents)
            pool.index_copy_(0, slots, states)  # a run's last chunk is written last
        return out


class _Levels:
    """Orders chunks by their depth in the tree. Those of one depth are a level, which is computed as one batch."""

    def __init__(self, chunks: Chunks, device: torch.device) -> None:
        depths = _depths(chunks.parents)
        order = np.argsort(depths, kind="stable")
        counts = np.bincount(depths)
        within_level = np.argsort(order) - (counts.cumsum() - counts)[depths]
        parents = np.where(chunks.parents < 0, within_level, within_level[chunks.parents])
        self._counts: list[int] = counts.tolist()
        # Each chunk's parent in the level before. A root has its own number here.
        self.parents = to_device(parents[order], device).split(self._counts)

        tokens = chunks.starts[order, None] + np.arange((chunks.stops - chunks.starts).max())
        is_token = tokens < chunks.stops[order, None]
        self._tokens = to_device(np.where(is_token, tokens + 1, 0), device)
        self._places = to_device(np.flatnonzero(is_token)[np.argsort(tokens[is_token])], device)

    def scan(
        self, initial: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs and the states after each level. `initial` has a state for each root, or one for all."""
        group = values.shape[1] // keys.shape[1]
        # These are [chunks, key heads, group or 1, tokens, size]. A padding token is zeros and leaves the state alone.
        q = self._chunked(queries, 1)
        k = self._chunked(keys, 1)
        v = self._chunked(values, group)
        g = self._chunked(log_decays[..., None], group)

        # decays[i, j] is from token j to token i. A difference of running sums would lose the slow decays' digits.
        decays = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp().tril()
        from_start = g.cumsum(-2).exp()
        to_end = decays[..., -1, :, None]
        batches = [q, k, v, from_start, to_end, q @ k.mT * decays]
        if betas is not None:
            beta = self._chunked(betas[..., None], group)
            system = (k @ k.mT * decays * beta).tril(-1)
            batches.append(
                torch.linalg.solve_triangular(system, beta[..., 0].diag_embed(), upper=False, unitriangular=True)
            )

        outputs = []
        levels = []
        states = initial.expand(self._counts[0], -1, -1, -1)
        for parents, *level in zip(self.parents, *(each.split(self._counts) for each in batches), strict=True):
            out, states = _scan_chunks(states.index_select(0, parents).unflatten(1, (-1, group)), *level)
            states = states.flatten(1, 2)
            outputs.append(out)
            levels.append(states)
        rows = torch.cat(outputs).movedim(3, 1).flatten(0, 1)
        return rows.index_select(0, self._places).flatten(1, 2).to(values.dtype), levels

    def _chunked(self, heads: Tensor, group: int) -> Tensor:
        rows = _rows_or_zeros(heads.flatten(1).float(), self._tokens)
        return rows.unflatten(2, (-1, group, heads.shape[2])).movedim(1, 3)


def _scan_chunks(
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    from_start: Tensor,
    to_end: Tensor,
    scores: Tensor,
    solver: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the chunks' outputs, and the states after them."""
    updates = v if solver is None else solver @ (v - from_start * (k @ states))
    out = from_start * (q @ states) + scores @ updates
    return out, from_start[..., -1:, :] * states + k.mT @ (to_end * updates)


def _step(
    states: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None
) -> Tensor:
    """Advance each of `states` by one token, in place, and return the outputs."""
    group = values.shape[1] // keys.shape[1]
    q, k = (each.float().repeat_interleave(group, 1)[:, :, None] for each in (queries, keys))
    states *= log_decays.exp()[..., None, None]
    updates = values.float()[:, :, None]
    if betas is not None:
        updates = betas.float()[..., None, None] * (updates - k @ states)
    states.addcmul_(k.mT, updates)
    return (q @ states)[:, :, 0].to(values.dtype)


def _rows_or_zeros(rows: Tensor, numbers: Tensor) -> Tensor:
    """Select rows numbered from 1, where 0 gives zeros. Unlike indexing, this has a deterministic gradient."""
    return F.embedding(numbers, F.pad(rows, (0, 0, 1, 0)), padding_idx=0)


def _depths(parents: Ints) -> Ints:
    depths = np.zeros_like(parents)
    for chunk in np.flatnonzero(parents >= 0):
        depths[chunk] = depths[parents[chunk]] + 1
    return depths
