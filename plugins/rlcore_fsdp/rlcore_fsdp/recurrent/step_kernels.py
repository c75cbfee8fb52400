"""Triton kernels for decoding one token a row, which update a pool of states in place.

They find the pool by its distance from an anchor, so a captured graph outlives the pool.

Decoding is bound by the states' memory traffic, so a state is written only in every few steps. In between, each update
is deferred: it is stored in a short list, which every step applies to the state that it has read. An entry of the
list is a key, a value, and the decay once for each block of V. A decay of 0 marks the entry as unused.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.needs import DECAY_SLOTS

_DECAY_SLOTS = tl.constexpr(DECAY_SLOTS)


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


@triton.jit
def _updated(state, deferred, dims, columns, KEY: tl.constexpr, VALUE: tl.constexpr, DEFERRED: tl.constexpr):
    """Return a block of a state after its deferred updates, and their number."""
    count = 0
    for index in tl.static_range(DEFERRED):
        entry = deferred + index * (KEY + VALUE + _DECAY_SLOTS)
        # Unused entries are read too, since loads that wait for the decay would be slower.
        decay = tl.load(entry + KEY + VALUE + tl.program_id(0))
        k = tl.where(decay == 0, 0.0, tl.load(entry + dims, dims < KEY, 0.0))
        u = tl.load(entry + KEY + columns, columns < VALUE, 0.0)
        state = state * tl.where(decay == 0, 1.0, decay) + k[:, None] * u[None, :]
        count += tl.where(decay == 0, 0, 1)
    return state, count


@triton.jit
def _forget(deferred, KEY: tl.constexpr, VALUE: tl.constexpr, DEFERRED: tl.constexpr):
    for index in tl.static_range(DEFERRED):
        tl.store(deferred + index * (KEY + VALUE + _DECAY_SLOTS) + KEY + VALUE + tl.program_id(0), 0.0)


@triton.jit(do_not_specialize_on_alignment=["distances", "slots", "log_decays", "betas"])
def scan(
    anchor, distances, slots, queries, keys, values, log_decays, betas, out, query_stride, key_stride, value_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    DEFERRED: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Advance the state of one row, head and block of V. The strides are from one row to the next."""
    head = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64)
    dims = tl.arange(0, KEY_WIDTH)
    columns = tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    place = tl.load(slots + row).to(tl.int64) * HEADS + head
    pointers = _pool(anchor, distances, tl.float32) + place * (KEY * VALUE) + dims[:, None] * VALUE + columns[None, :]
    deferred = _pool(anchor, distances + 1, tl.float32) + place * (DEFERRED * (KEY + VALUE + _DECAY_SLOTS))
    mask = (dims[:, None] < KEY) & (columns[None, :] < VALUE)
    q = tl.load(queries + row * query_stride + head // GROUP * KEY + dims, dims < KEY, 0.0).to(tl.float32)
    k = tl.load(keys + row * key_stride + head // GROUP * KEY + dims, dims < KEY, 0.0).to(tl.float32)
    u = tl.load(values + row * value_stride + head * VALUE + columns, columns < VALUE, 0.0).to(tl.float32)
    at = row * HEADS + head
    decay = tl.exp(tl.load(log_decays + at).to(tl.float32))
    decay = tl.where(decay == 0, 1e-37, decay)
    if betas is not None:
        beta = tl.load(betas + at).to(tl.float32)
    state, count = _updated(tl.load(pointers, mask, 0.0), deferred, dims, columns, KEY, VALUE, DEFERRED)
    state *= decay
    if betas is not None:
        u = beta * (u - tl.sum(state * k[:, None], 0))
    state += k[:, None] * u[None, :]
    tl.store(out + at * VALUE + columns, tl.sum(state * q[:, None], 0), columns < VALUE)
    tl.debug_barrier()  # Every thread has read the list before it changes.
    if count == DEFERRED:
        tl.store(pointers, state, mask)
        _forget(deferred, KEY, VALUE, DEFERRED)
    else:
        entry = deferred + count * (KEY + VALUE + _DECAY_SLOTS)
        tl.store(entry + dims, k, dims < KEY)  # Every block of V writes the same key.
        tl.store(entry + KEY + columns, u, columns < VALUE)
        tl.store(entry + KEY + VALUE + tl.program_id(0), decay)


@triton.jit
def settle(
    states, deferred, slots, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    DEFERRED: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the deferred updates of one slot, head and block of V into its state."""
    dims = tl.arange(0, KEY_WIDTH)
    columns = tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    place = tl.load(slots + tl.program_id(2)).to(tl.int64) * HEADS + tl.program_id(1)
    pointers = states + place * (KEY * VALUE) + dims[:, None] * VALUE + columns[None, :]
    deferred += place * (DEFERRED * (KEY + VALUE + _DECAY_SLOTS))
    mask = (dims[:, None] < KEY) & (columns[None, :] < VALUE)
    state, count = _updated(tl.load(pointers, mask, 0.0), deferred, dims, columns, KEY, VALUE, DEFERRED)
    tl.debug_barrier()
    if count > 0:
        tl.store(pointers, state, mask)
        _forget(deferred, KEY, VALUE, DEFERRED)
