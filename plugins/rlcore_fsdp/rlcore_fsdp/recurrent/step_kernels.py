"""Triton kernels for decoding one token a row, which update a pool of states in place.

They find the pool by its distance from an anchor, so a captured graph outlives the pool.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _pool(anchor, distance, DTYPE: tl.constexpr):
    size: tl.constexpr = DTYPE.primitive_bitwidth // 8
    return anchor.to(tl.pointer_type(DTYPE)) + tl.multiple_of(tl.load(distance) // size, 16 // size)


@triton.jit(do_not_specialize_on_alignment=["distance", "slots"])
def convolve(
    anchor, distance, slots, inputs, weight, out, row_stride, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Convolve one row's block of channels, and shift its cached inputs. LINES is WIDTH padded to a power of two."""
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid = channel < CHANNELS
    line = tl.arange(0, LINES)[:, None]
    slot = tl.load(slots + row).to(tl.int64)
    kept = _pool(anchor, distance, inputs.dtype.element_ty) + (slot * (WIDTH - 1) + line) * CHANNELS + channel[None, :]
    new = tl.load(inputs + row * row_stride + channel, valid, 0.0)
    window = tl.where(line == WIDTH - 1, new[None, :], tl.load(kept, valid[None, :] & (line < WIDTH - 1), 0.0))
    taps = tl.load(weight + channel[None, :] * WIDTH + line, valid[None, :] & (line < WIDTH), 0.0)
    tl.store(out + row * CHANNELS + channel, tl.sum(window.to(tl.float32) * taps.to(tl.float32), 0), valid)
    tl.debug_barrier()  # every thread has read its line before another overwrites it
    tl.store(kept - CHANNELS, window, valid[None, :] & (line > 0) & (line < WIDTH))


@triton.jit(do_not_specialize_on_alignment=["distance", "slots", "log_decays", "betas"])
def scan(
    anchor, distance, slots, queries, keys, values, log_decays, betas, out, query_stride, key_stride, value_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Advance the state of one row, head and block of V. The strides are from one row to the next."""
    head = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    dims = tl.arange(0, KEY_WIDTH)
    columns = tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    first = _pool(anchor, distance, tl.float32) + (tl.load(slots + row).to(tl.int64) * HEADS + head) * (KEY * VALUE)
    pointers = first + dims[:, None] * VALUE + columns[None, :]
    mask = (dims[:, None] < KEY) & (columns[None, :] < VALUE)
    state = tl.load(pointers, mask, 0.0)
    q = tl.load(queries + row * query_stride + head // GROUP * KEY + dims, dims < KEY, 0.0).to(tl.float32)
    k = tl.load(keys + row * key_stride + head // GROUP * KEY + dims, dims < KEY, 0.0).to(tl.float32)
    u = tl.load(values + row * value_stride + head * VALUE + columns, columns < VALUE, 0.0).to(tl.float32)
    at = row * HEADS + head
    state *= tl.exp(tl.load(log_decays + at))
    if betas is not None:
        u = tl.load(betas + at).to(tl.float32) * (u - tl.sum(state * k[:, None], 0))
    state += k[:, None] * u[None, :]
    tl.store(pointers, state, mask)
    tl.store(out + at * VALUE + columns, tl.sum(state * q[:, None], 0), columns < VALUE)
