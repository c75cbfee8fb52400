"""Launches the scan's kernels, as an operator with gradients that a compiled layer can call.

The kernels read four flat tables:

- `chunks` has each chunk's first token and the one after its last.
- `stretches` has the same for each stretch of tokens without a branch. Then come its first chunk, the slot of a pool
  that it takes its state from, and the slot that it leaves its state in. A slot of -1 is none.
- `roots` has each tree's first stretch, and then the number of stretches.
- `forks` has at least one entry for each slot that a prefix tree needs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from rlcore_fsdp.packing import Ints
from rlcore_fsdp.recurrent import scan_kernels as kernels
from rlcore_fsdp.recurrent.chunks import CHUNK, Chunks
from rlcore_fsdp.triton_rows import width_of

# The key is the dtype's size in bytes. These are tuned on an H100, and heads of 128 fit Ampere's shared memory.
# Small heads are padded to these blocks: on Hopper, Triton can miscompile 16-bit products with 32 columns.
# With two stages there, `gradients` gave results that did not repeat.
_LAUNCHES = {
    2: {
        "prepare": {"KEY_BLOCK": 64, "num_warps": 4, "num_stages": 2},
        "walk": {"VALUE_BLOCK": 64, "num_warps": 4, "num_stages": 2},
        "walk_back": {"VALUE_BLOCK": 64, "num_warps": 4, "num_stages": 2},
        "gradients": {"KEY_BLOCK": 64, "VALUE_BLOCK": 64, "num_warps": 4, "num_stages": 1},
    },
    4: {
        "prepare": {"KEY_BLOCK": 16, "num_warps": 8, "num_stages": 1},
        "walk": {"VALUE_BLOCK": 16, "num_warps": 8, "num_stages": 1},
        "walk_back": {"VALUE_BLOCK": 16, "num_warps": 8, "num_stages": 1},
        "gradients": {"KEY_BLOCK": 32, "VALUE_BLOCK": 16, "num_warps": 8, "num_stages": 1},
    },
}


def walking_tables(parents: Ints, stretches: Chunks, sources: Ints, targets: Ints) -> list[Ints]:
    """Return the tables `chunks`, `stretches` and `roots`, from the tokens' parents and the stretches' slots."""
    chunks = Chunks.of_tokens(parents)
    first_chunks = np.searchsorted(chunks.starts, stretches.starts)
    return [
        np.column_stack([chunks.starts, chunks.stops]),
        np.column_stack([stretches.starts, stretches.stops, first_chunks, sources, targets]),
        np.append(np.flatnonzero(stretches.parents < 0), len(stretches.starts)),
    ]


class Scan:
    """Launches the kernels for one set of contiguous inputs. The log decays and the betas are in fp32."""

    def __init__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        betas: Tensor | None,
        tables: list[Tensor],
    ) -> None:
        self._heads = queries, keys, values
        self._log_decays = log_decays
        self._chunks, self._stretches, self._roots = tables[:3]
        self._chunk_count = len(self._chunks) // 2
        heads = values.shape[1]
        self._has_betas = betas is not None
        self._shape = {"HEADS": heads, "GROUP": heads // keys.shape[1], "KEY": keys.shape[2], "VALUE": values.shape[2]}

        scores = values.new_empty(self._chunk_count, heads, CHUNK, CHUNK)
        inverses = torch.empty_like(scores) if self._has_betas else None
        self._gates = log_decays.new_empty(self._chunk_count, heads, 3, CHUNK)
        self._prepared = scores, inverses, self._gates
        kernels.prepare[(self._chunk_count * heads,)](
            queries, keys, log_decays, betas, *self._prepared, self._chunks, **self._options("prepare")
        )

    def outputs(self, pool: Tensor) -> Tensor:
        """Return the scan's outputs, reading and writing the stretches' states in `pool`."""
        out = torch.empty_like(self._heads[2])
        self._walk("walk", *self._heads, *self._prepared, pool, out, None, FOR_GRADIENTS=False)
        return out

    def gradients(self, pool: Tensor, d_out: Tensor) -> list[Tensor]:
        """Return the gradients of the inputs, in order. The chunks' states are recomputed, since they are large."""
        queries, keys, values = self._heads
        states = values.new_empty(self._chunk_count, *pool.shape[1:])
        updates = torch.empty_like(values) if self._has_betas else values
        self._walk("walk", *self._heads, *self._prepared, pool, updates, states, FOR_GRADIENTS=True)

        d_queries, d_keys, d_values, d_states = map(torch.empty_like, (*self._heads, states))
        d_errors = torch.empty_like(values) if self._has_betas else None
        self._walk("walk_back", queries, keys, d_out, *self._prepared, pool.zero_(), d_values, d_errors, d_states)

        options = self._options("gradients")
        blocks = cdiv(keys.shape[2], options["KEY_BLOCK"])
        d_log_decays = self._log_decays.new_empty(*values.shape[:2], blocks)
        d_betas = torch.empty_like(d_log_decays) if self._has_betas else None
        kernels.gradients[(self._chunk_count * keys.shape[1] * blocks,)](
            *self._heads, self._log_decays, self._gates, updates, states, d_out, d_errors, d_states,
            d_queries, d_keys, d_log_decays, d_betas, self._chunks, **options,
        )  # fmt: skip
        return [d_queries, d_keys, d_values, *(terms.sum(2) for terms in (d_log_decays, d_betas) if terms is not None)]

    def _walk(self, kernel: str, *tensors: Tensor | None, **flags: bool) -> None:
        options = self._options(kernel) | flags | {"KEY_WIDTH": max(width_of(self._shape["KEY"]), 64)}
        programs = (len(self._roots) - 1) * options["HEADS"] * cdiv(options["VALUE"], options["VALUE_BLOCK"])
        getattr(kernels, kernel)[(programs,)](*tensors, self._stretches, self._roots, **options)

    def _options(self, kernel: str) -> dict[str, int]:
        return self._shape | {"DELTA": self._has_betas} | _LAUNCHES[self._heads[2].itemsize][kernel]


@torch.library.custom_op("rlcore_fsdp::tree_scan", mutates_args=())
def scan(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None, tables: list[Tensor]
) -> Tensor:
    """Scan along a prefix tree, with every root starting from a state of zeros."""
    return Scan(queries, keys, values, log_decays, betas, tables).outputs(_pool(keys, values, tables))


@scan.register_fake
def _like_values(queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


@torch.library.custom_op("rlcore_fsdp::tree_scan_gradients", mutates_args=())
def _gradients(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    betas: Tensor | None,
    tables: list[Tensor],
    d_out: Tensor,
) -> list[Tensor]:
    return Scan(queries, keys, values, log_decays, betas, tables).gradients(_pool(keys, values, tables), d_out)


@_gradients.register_fake
def _like_inputs(*inputs: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs[:5] if each is not None]


def _pool(keys: Tensor, values: Tensor, tables: list[Tensor]) -> Tensor:
    return values.new_empty(len(tables[3]), values.shape[1], keys.shape[2], values.shape[2], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5], *inputs[5])


def _backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    queries, keys, values, log_decays, betas, *tables = ctx.saved_tensors
    gradients = _gradients(queries, keys, values, log_decays, betas, tables, d_out.contiguous())
    return *gradients[:4], None if betas is None else gradients[4], [None] * len(tables)


scan.register_autograd(_backward, setup_context=_save)
