"""The Triton functions that the attention kernels share.

Triton's block sizes are powers of two, so a head of SIZE is padded to WIDTH.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.triton_launch import next_power_of_2

LOG2_E = tl.constexpr(1.4426950408889634)  # Attention keeps its scores in base 2, for which a GPU has an instruction.


def width_of(size: int) -> int:
    """Return the block width for a head: a power of two, and at least the 16 that tl.dot needs."""
    return max(next_power_of_2(size), 16)


@triton.jit
def load_rows(rows, valid, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Load a head from each pointer, with zeros for invalid rows and for padding."""
    columns = tl.arange(0, WIDTH)[None, :]
    if SIZE == WIDTH:
        return tl.load(rows[:, None] + columns, valid[:, None], 0.0)
    else:
        return tl.load(rows[:, None] + columns, valid[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(rows, valid, data, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Store the valid rows of `data`, without their padding."""
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(rows[:, None] + columns, data, valid[:, None] & (columns < SIZE))


@triton.jit
def capped(products, scale, CAP: tl.constexpr):
    """Return products that give soft-capped scores when multiplied by `scale`, and the cap's derivative."""
    if CAP > 0:
        tanh = 2 * tl.sigmoid(products * (2 * scale / CAP)) - 1
        return tanh * (CAP / scale), 1 - tanh * tanh
    else:
        return products, tl.full([], 1.0, tl.float32)


@triton.jit
def softmax_step(products, factor, top, total):
    """Add masked products to a running softmax, in which `factor` turns a product into a score in base 2.

    Return their weights, the factor by which the earlier sums shrink, and the new top and total.
    """
    higher = tl.maximum(top, tl.max(products, 1) * factor)
    weights = tl.exp2(products * factor - higher[:, None])
    shrink = tl.exp2(top - higher)
    return weights, shrink, higher, total * shrink + tl.sum(weights, 1)
