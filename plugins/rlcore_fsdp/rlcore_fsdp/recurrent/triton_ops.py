"""Runs the convolution and the scan of recurrent layers on the Triton kernels. plain.py defines both."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.needs import DECAY_SLOTS, DEFERRED_UPDATES
from rlcore_fsdp.packing import Ints, Tree
from rlcore_fsdp.recurrent import step_kernels, triton_convolution, triton_scan
from rlcore_fsdp.recurrent.chunks import Chunks
from rlcore_fsdp.triton_launch import cdiv, next_power_of_2
from rlcore_fsdp.triton_rows import width_of

_CONVOLVE_STEP = {"BLOCK": 1024, "num_warps": 4}


class TritonRecurrence:
    """Runs recurrent layers for training. It holds only tensors, so one compiled layer serves trees of every size."""

    compiles = True

    def __init__(self, tree: Tree, device: torch.device) -> None:
        parents = tree.parents()
        stretches = Chunks.of_tokens(parents, len(tree))
        # A stretch that others go on from ends in a fork, and has a slot for its state.
        forked = np.unique(stretches.parents[stretches.parents >= 0])
        targets = np.full(len(stretches.starts), -1)
        targets[forked] = np.arange(len(forked))
        sources = np.where(stretches.parents < 0, -1, targets[stretches.parents])
        forks = np.pad(stretches.stops[forked] - 1, (0, max(2 - len(forked), 0)))
        nodes = np.column_stack([parents, tree.positions, tree.ends])
        tables = [nodes, *triton_scan.walking_tables(parents, stretches, sources, targets), forks]
        self._nodes, *self._tables = (_flat(table, device) for table in tables)
        for table in (self._nodes, *self._tables):
            torch._dynamo.maybe_mark_dynamic(table, 0)  # No table has size 0 or 1, on which the compiler specialises.

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve along the tree, with a custom op that has gradients."""
        return triton_convolution.convolve(inputs.contiguous(), _taps(weight), self._nodes, self._tables[-1])

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
        """Scan along the tree, with a custom op that has gradients."""
        return triton_scan.scan(*_scan_inputs(queries, keys, values, log_decays, betas), self._tables)


class TritonCachedRecurrence:
    """Runs recurrent layers for prefill, on the training kernels. It takes PlainCachedRecurrence's arguments."""

    def __init__(self, slots: np.ndarray, lengths: np.ndarray, device: torch.device) -> None:
        self.slots = to_device(slots.astype(np.int64), device)
        self._lengths = lengths
        self._parents = Tree.of_lengths(lengths.tolist()).parents()
        runs = Chunks.of_tokens(self._parents, len(self._parents))
        self._tables = [_flat(table, device) for table in triton_scan.walking_tables(self._parents, runs, slots, slots)]
        self._histories: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, pool: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve each run after its cached inputs, and cache its latest inputs in `pool`."""
        kept = pool.shape[1]
        if kept not in self._histories:
            self._histories[kept] = self._history(kept, pool.device)
        nodes, latest = self._histories[kept]
        joined = torch.cat([pool.index_select(0, self.slots).flatten(0, 1), inputs])
        pool.index_copy_(0, self.slots, F.embedding(latest, joined))
        return triton_convolution.convolve(joined, _taps(weight), nodes, nodes[:0])[-len(inputs) :]

    def scan(
        self, pool: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None
    ) -> Tensor:
        """Scan each run from its state in `pool`, and leave its final state there."""
        return triton_scan.Scan(*_scan_inputs(queries, keys, values, log_decays, betas), self._tables).outputs(pool)

    def _history(self, kept: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the nodes of a row that begins with every run's `kept` cached inputs, and each run's latest tokens."""
        earlier = len(self._lengths) * kept
        parents = np.arange(earlier + len(self._parents)) - 1
        parents[earlier + np.flatnonzero(self._parents < 0)] = np.arange(kept - 1, earlier, kept)
        latest = [earlier + self._lengths.cumsum() - 1]
        while len(latest) < kept:
            latest.insert(0, parents[latest[0]])
        nodes = np.pad(parents[:, None], ((0, 0), (0, 2)))  # only gradients need the other columns
        return _flat(nodes, device), to_device(np.column_stack(latest), device)


def convolve_step(anchor: Tensor, distance: Tensor, slots: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Convolve one token for each row, also in a CUDA graph. The pool begins `distance[0]` bytes after `anchor`."""
    inputs = _dense_rows(inputs)
    channels, width = weight.shape
    out = inputs.new_empty(inputs.shape)
    step_kernels.convolve[len(inputs), cdiv(channels, _CONVOLVE_STEP["BLOCK"])](
        anchor, distance, slots, inputs, weight.contiguous(), out, inputs.stride(0),
        channels, width, next_power_of_2(width), **_CONVOLVE_STEP,
    )  # fmt: skip
    return out


def scan_step(
    anchor: Tensor,
    distances: Tensor,
    slots: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    betas: Tensor | None,
) -> Tensor:
    """Scan one token for each row, also in a CUDA graph.

    The pools of states and of their deferred updates begin `distances` bytes after `anchor`.
    """
    rows, heads, value_size = values.shape
    _, key_heads, key_size = keys.shape
    dense = [_dense_rows(each) for each in (queries, keys, values)]
    out = values.new_empty(values.shape)
    options = _scan_options(value_size)
    step_kernels.scan[cdiv(value_size, options["VALUE_BLOCK"]), heads, rows](
        anchor, distances, slots, *dense, log_decays.contiguous(), None if betas is None else betas.contiguous(), out,
        *(each.stride(0) for each in dense), heads, heads // key_heads, key_size, value_size, width_of(key_size),
        **options,
    )  # fmt: skip
    return out


def settle(states: Tensor, deferred: Tensor, slots: Tensor) -> None:
    """Apply the updates that `scan_step` has deferred in these slots, so that other code can read their states."""
    _, heads, key_size, value_size = states.shape
    options = _scan_options(value_size)
    step_kernels.settle[cdiv(value_size, options["VALUE_BLOCK"]), heads, len(slots)](
        states, deferred, slots, heads, key_size, value_size, width_of(key_size), **options
    )


def _scan_options(value_size: int) -> dict[str, int]:
    value_block = max(width_of(value_size) // DECAY_SLOTS, 32)
    return {"DEFERRED": DEFERRED_UPDATES, "VALUE_BLOCK": value_block, "num_warps": 4}


def _flat(table: Ints, device: torch.device) -> Tensor:
    return to_device(table.astype(np.int32).ravel(), device)


def _taps(weight: Tensor) -> Tensor:
    return weight.float().flip(1).T.contiguous()


def _scan_inputs(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Convert the inputs to the one layout and set of dtypes that the kernels were tested with."""
    return (
        queries.to(values.dtype).contiguous(),
        keys.to(values.dtype).contiguous(),
        values.contiguous(),
        log_decays.float().contiguous(),
        None if betas is None else betas.float().contiguous(),
    )


def _dense_rows(tensor: Tensor) -> Tensor:
    """Copy only if a row is not contiguous, since a copy would add a kernel to every decoding step."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()
