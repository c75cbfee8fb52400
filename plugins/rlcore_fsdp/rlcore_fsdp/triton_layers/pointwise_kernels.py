"""Triton kernels for what a layer does between its matrix products: RMSNorm, RoPE and SwiGLU, with their gradients.

They compute in fp32. A weight's gradient is left as one partial sum for each program, so that results repeat.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.triton_launch import Kernel, await_inputs


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@Kernel
@triton.jit
def normalise(states, weight, out, eps, SIZE: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr):
    """Apply RMSNorm to one row."""
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    await_inputs(OVERLAP)
    x = _load(states + at, column < SIZE)
    scales = _load(weight + column, column < SIZE)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * scales, column < SIZE)


@Kernel
@triton.jit(do_not_specialize=["count"])
def normalise_backward(
    states, weight, d_out, d_residual, d_states, d_weights, count, eps, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Compute RMSNorm's gradients, and add the gradient that bypasses it along the residual stream."""
    column = tl.arange(0, WIDTH)
    scales = _load(weight + column, column < SIZE)[None, :]
    d_scales = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = row.to(tl.int64) * SIZE + column[None, :]
        mask = (row < count) & (column[None, :] < SIZE)
        x = _load(states + at, mask)
        d = _load(d_out + at, mask)
        bypassing = _load(d_residual + at, mask)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        unit = x * inverse
        d_scales += d * unit
        d *= scales
        tl.store(d_states + at, (d - unit * tl.sum(d * unit, 1)[:, None] / SIZE) * inverse + bypassing, mask)
    tl.store(d_weights + tl.program_id(0) * SIZE + column, tl.sum(d_scales, 0), column < SIZE)


@Kernel
@triton.jit(do_not_specialize=["count"])
def add_sums(partial_sums, total, count, SIZE: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    """Add `count` rows of partial sums to a total, for some of its columns."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        sums += _load(partial_sums + row * SIZE + column[None, :], (row < count) & (column[None, :] < SIZE))
    tl.store(total + column, _load(total + column, column < SIZE) + tl.sum(sums, 0), column < SIZE)


@triton.jit
def _head_layout(HEADS: tl.constexpr, SIZE: tl.constexpr, LINES: tl.constexpr, WIDTH: tl.constexpr):
    """Return the columns of a head's first half, their places in a token's heads, and which of those exist."""
    head = tl.arange(0, LINES)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    return column, head * SIZE + column, (head < HEADS) & (column < SIZE // 2)


@triton.jit
def _halves(pointers, mask, SIZE: tl.constexpr):
    return _load(pointers, mask), _load(pointers + SIZE // 2, mask)


@triton.jit
def _store_halves(pointers, mask, first, second, SIZE: tl.constexpr):
    tl.store(pointers, first, mask)
    tl.store(pointers + SIZE // 2, second, mask)


@triton.jit
def _rotate_heads(
    source, target, weight, cos, sin, eps, HEADS: tl.constexpr, SIZE: tl.constexpr, LINES: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    column, at, mask = _head_layout(HEADS, SIZE, LINES, WIDTH)
    first, second = _halves(source + at, mask, SIZE)
    cos_first, cos_second = _halves(cos + column, column < SIZE // 2, SIZE)
    sin_first, sin_second = _halves(sin + column, column < SIZE // 2, SIZE)
    if weight is not None:
        scale_first, scale_second = _halves(weight + column, column < SIZE // 2, SIZE)
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
        first *= inverse * scale_first
        second *= inverse * scale_second
    rotated_first = first * cos_first - second * sin_first
    _store_halves(target + at, mask, rotated_first, second * cos_second + first * sin_second, SIZE)


@Kernel
@triton.jit
def split_heads(
    joined, query_weight, key_weight, cos, sin, queries, keys, values, eps, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, LINES: tl.constexpr, KEY_LINES: tl.constexpr, WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Three programs share a token. One normalises and rotates its queries, one its keys, and one copies its values."""
    token = tl.program_id(0).to(tl.int64)
    joined += token * (HEADS + 2 * KEY_HEADS) * SIZE
    cos += token * SIZE
    sin += token * SIZE
    await_inputs(OVERLAP)
    if tl.program_id(1) == 0:
        _rotate_heads(joined, queries + token * HEADS * SIZE, query_weight, cos, sin, eps, HEADS, SIZE, LINES, WIDTH)
    elif tl.program_id(1) == 1:
        _rotate_heads(
            joined + HEADS * SIZE, keys + token * KEY_HEADS * SIZE, key_weight, cos, sin, eps,
            KEY_HEADS, SIZE, KEY_LINES, WIDTH,
        )  # fmt: skip
    else:
        _, at, mask = _head_layout(KEY_HEADS, SIZE, KEY_LINES, WIDTH)
        first, second = _halves(joined + (HEADS + KEY_HEADS) * SIZE + at, mask, SIZE)
        _store_halves(values + token * KEY_HEADS * SIZE + at, mask, first, second, SIZE)


@triton.jit
def _rotate_heads_backward(
    source, d_source, d_target, weight, d_weight, cos, sin, count, eps, STRIDE: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, LINES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    column, at, mask = _head_layout(HEADS, SIZE, LINES, WIDTH)
    d_scale_first = tl.zeros([LINES, WIDTH], tl.float32)
    d_scale_second = tl.zeros([LINES, WIDTH], tl.float32)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        given_first, given_second = _halves(d_target + token * HEADS * SIZE + at, mask, SIZE)
        d_first = given_first
        d_second = given_second
        if cos is not None:
            cos_first, cos_second = _halves(cos + token * SIZE + column, column < SIZE // 2, SIZE)
            sin_first, sin_second = _halves(sin + token * SIZE + column, column < SIZE // 2, SIZE)
            d_first = given_first * cos_first + given_second * sin_second
            d_second = given_second * cos_second - given_first * sin_first
        if weight is not None:
            first, second = _halves(source + token * STRIDE + at, mask, SIZE)
            scale_first, scale_second = _halves(weight + column, column < SIZE // 2, SIZE)
            inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
            first *= inverse
            second *= inverse
            d_scale_first += d_first * first
            d_scale_second += d_second * second
            d_first *= scale_first
            d_second *= scale_second
            mean = tl.sum(d_first * first + d_second * second, 1)[:, None] / SIZE
            d_first = (d_first - first * mean) * inverse
            d_second = (d_second - second * mean) * inverse
        _store_halves(d_source + token * STRIDE + at, mask, d_first, d_second, SIZE)
    if weight is not None:
        sums = tl.sum(d_scale_first, 0)[None, :], tl.sum(d_scale_second, 0)[None, :]
        _store_halves(d_weight + column, column < SIZE // 2, sums[0], sums[1], SIZE)


@Kernel
@triton.jit(do_not_specialize=["count"])
def split_heads_backward(
    joined, query_weight, key_weight, cos, sin, d_queries, d_keys, d_values, d_joined, d_weights, count, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, LINES: tl.constexpr, KEY_LINES: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of `split_heads`. Those of the two norms' weights go to [programs, 2, SIZE]."""
    STRIDE: tl.constexpr = (HEADS + 2 * KEY_HEADS) * SIZE
    d_weights += tl.program_id(0) * 2 * SIZE
    if tl.program_id(1) == 0:
        _rotate_heads_backward(
            joined, d_joined, d_queries, query_weight, d_weights, cos, sin, count, eps,
            STRIDE, HEADS, SIZE, LINES, WIDTH,
        )  # fmt: skip
    elif tl.program_id(1) == 1:
        _rotate_heads_backward(
            joined + HEADS * SIZE, d_joined + HEADS * SIZE, d_keys, key_weight, d_weights + SIZE, cos, sin, count, eps,
            STRIDE, KEY_HEADS, SIZE, KEY_LINES, WIDTH,
        )  # fmt: skip
    else:
        _rotate_heads_backward(
            joined, d_joined + (HEADS + KEY_HEADS) * SIZE, d_values, None, None, None, None, count, eps,
            STRIDE, KEY_HEADS, SIZE, KEY_LINES, WIDTH,
        )  # fmt: skip


@Kernel
@triton.jit
def swiglu(joined, scales, out, SIZE: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr):
    """Gate the second half of a row with the SiLU of its first, and multiply it by any scale that the row has."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * STEP + tl.arange(0, STEP)
    await_inputs(OVERLAP)
    gate, up = _halves(joined + row * 2 * SIZE + column, column < SIZE, 2 * SIZE)
    if scales is not None:
        up *= tl.load(scales + row).to(tl.float32)
    tl.store(out + row * SIZE + column, gate * tl.sigmoid(gate) * up, column < SIZE)


@Kernel
@triton.jit
def swiglu_backward(joined, scales, d_out, d_joined, d_scales, out, SIZE: tl.constexpr, STEP: tl.constexpr):
    """Compute the gradients of `swiglu` for a row. With `out`, compute its output again too."""
    row = tl.program_id(0).to(tl.int64)
    scale = 1.0 if scales is None else tl.load(scales + row).to(tl.float32)
    d_scale = tl.zeros([STEP], tl.float32)
    for start in range(0, SIZE, STEP):
        column = start + tl.arange(0, STEP)
        gate, up = _halves(joined + row * 2 * SIZE + column, column < SIZE, 2 * SIZE)
        d = _load(d_out + row * SIZE + column, column < SIZE)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        d_scale += d * silu * up
        d *= scale
        d_gate = d * up * (sigmoid + silu * (1 - sigmoid))
        _store_halves(d_joined + row * 2 * SIZE + column, column < SIZE, d_gate, d * silu, 2 * SIZE)
        if out is not None:
            tl.store(out + row * SIZE + column, silu * up * scale, column < SIZE)
    if scales is not None:
        tl.store(d_scales + row, tl.sum(d_scale))
