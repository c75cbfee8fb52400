"""Heads in Triton, whose blocks have powers of two for sizes. A head of SIZE values is padded to WIDTH."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


def width_of(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # as tl.dot needs


@triton.jit
def load_rows(rows, valid, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    if SIZE == WIDTH:
        return tl.load(rows[:, None] + columns, valid[:, None], 0.0)
    else:
        return tl.load(rows[:, None] + columns, valid[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(rows, valid, data, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(rows[:, None] + columns, data, valid[:, None] & (columns < SIZE))


@triton.jit
def capped(products, scale, CAP: tl.constexpr):
    """Products of queries and keys, such that times `scale` they are soft-capped scores, and the derivative of that."""
    if CAP > 0:
        tanh = 2 * tl.sigmoid(products * (2 * scale / CAP)) - 1
        return tanh * (CAP / scale), 1 - tanh * tanh
    else:
        return products, tl.full([], 1.0, tl.float32)
