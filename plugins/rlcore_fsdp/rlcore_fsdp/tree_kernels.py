"""Triton kernels for attention over a prefix tree and for its gradients, after FlashAttention-2 (Dao, 2023).

A program has a tile of tokens in one segment, and nothing is added atomically, so results repeat. `nodes` has the
columns of triton_attention's table. Scores are in base 2. Under LIMITED, a token sees only the range that its
columns give, and otherwise itself and all its ancestors. A CAP of 0 is none.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.triton_launch import Kernel
from rlcore_fsdp.triton_rows import LOG2_E, capped, load_rows, softmax_step, store_rows

_POSITION, _END, _FIRST, _PARENT, _EARLIEST, _LATEST, _COLUMNS = (tl.constexpr(index) for index in range(7))


@triton.jit
def _query_tile(tiles, HEADS: tl.constexpr, PACK: tl.constexpr, TILE: tl.constexpr):
    """Return a line for each token and each of PACK heads. Late tiles see the most keys, so they start first."""
    tile = tiles + (tl.num_programs(1) - 1 - tl.program_id(1)) * 2
    start, line = tl.load(tile) + tl.program_id(2) * TILE, tl.arange(0, PACK * TILE)
    stop, token = tl.minimum(tl.load(tile + 1), start + TILE), start + line % TILE
    at = token.to(tl.int64) * HEADS + tl.program_id(0) * PACK + line // TILE
    return token, token < stop, at, tl.where(start < stop, stop - 1, -1)


@triton.jit
def _latest(nodes, token, valid, last, LIMITED: tl.constexpr):
    """Return the last key that each line sees, and the last that any line sees."""
    if LIMITED:
        token = tl.load(nodes + token * _COLUMNS + _LATEST, valid, -1)
        last = tl.max(token)
    return token, last


@triton.jit
def _seen(nodes, last, token, valid, LIMITED: tl.constexpr):
    """Return the first key to read, each line's first key, and the parent, for the segment that ends at `last`."""
    node = nodes + last * _COLUMNS
    begin, earliest = tl.load(node + _FIRST), token * 0
    if LIMITED:
        earliest = tl.load(nodes + token * _COLUMNS + _EARLIEST, valid, 2**30) + last - tl.load(node + _POSITION)
        begin = tl.maximum(begin, tl.min(earliest))
    return begin, earliest, tl.load(node + _PARENT)


@triton.jit
def _scores(q, k, key, latest, earliest, scale, LIMITED: tl.constexpr, CAP: tl.constexpr):
    """Return the masked scores before scaling, and the derivative of the soft cap."""
    visible = key[None, :] <= latest[:, None]
    if LIMITED:
        visible &= key[None, :] >= earliest[:, None]
    scores, slope = capped(tl.dot(q, tl.trans(k), input_precision="ieee"), scale, CAP)
    return tl.where(visible, scores, float("-inf")), slope


@Kernel
@triton.jit
def attend(
    queries, keys, values, sinks, out, normalizers, nodes, tiles, scale, LIMITED: tl.constexpr, CAP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PACK: tl.constexpr,
):  # fmt: skip
    """Compute the output and the log-sum-exp of one tile of queries, walking from its segment up to the root."""
    token, valid, at, last = _query_tile(tiles, HEADS, PACK, TILE)
    latest, last = _latest(nodes, token, valid, last, LIMITED)
    q, head = load_rows(queries + at * KEY, valid, KEY, KEY_WIDTH), tl.program_id(0) * PACK // GROUP
    factor = scale * LOG2_E
    top, total = tl.full([PACK * TILE], -1e30, tl.float32), tl.zeros([PACK * TILE], tl.float32)
    if sinks is not None:
        top = tl.load(sinks + at % HEADS).to(tl.float32) * LOG2_E
        total += 1.0
    sums = tl.zeros([PACK * TILE, VALUE_WIDTH], tl.float32)
    while last >= 0:
        begin, earliest, parent = _seen(nodes, last, token, valid, LIMITED)
        for start in range(begin, last + 1, STEP):
            key = start + tl.arange(0, STEP)
            slot = key.to(tl.int64) * (HEADS // GROUP) + head
            k = load_rows(keys + slot * KEY, key <= last, KEY, KEY_WIDTH)
            v = load_rows(values + slot * VALUE, key <= last, VALUE, VALUE_WIDTH)
            scores = _scores(q, k, key, tl.minimum(latest, last), earliest, scale, LIMITED, CAP)[0]
            weights, shrink, top, total = softmax_step(scores, factor, top, total)
            sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        last = parent
    total = tl.where(valid, total, 1.0)
    store_rows(out + at * VALUE, valid, sums * (1 / total)[:, None], VALUE, VALUE_WIDTH)
    tl.store(normalizers + at, top + tl.log2(total), valid)


@Kernel
@triton.jit
def query_gradients(
    queries, keys, values, out, normalizers, d_out, d_queries, means, nodes, tiles, scale, LIMITED: tl.constexpr,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE: tl.constexpr, VALUE_WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PACK: tl.constexpr,
):  # fmt: skip
    """Compute the queries' gradients, and `means`: the weighted mean of each line's gradients of its weights."""
    token, valid, at, last = _query_tile(tiles, HEADS, PACK, TILE)
    latest, last = _latest(nodes, token, valid, last, LIMITED)
    q, head = load_rows(queries + at * KEY, valid, KEY, KEY_WIDTH), tl.program_id(0) * PACK // GROUP
    d, normalizer = load_rows(d_out + at * VALUE, valid, VALUE, VALUE_WIDTH), tl.load(normalizers + at, valid, 0.0)
    mean = tl.sum(d.to(tl.float32) * load_rows(out + at * VALUE, valid, VALUE, VALUE_WIDTH).to(tl.float32), 1)
    tl.store(means + at, mean, valid)
    d_q = tl.zeros([PACK * TILE, KEY_WIDTH], tl.float32)
    while last >= 0:
        begin, earliest, parent = _seen(nodes, last, token, valid, LIMITED)
        for start in range(begin, last + 1, STEP):
            key = start + tl.arange(0, STEP)
            slot = key.to(tl.int64) * (HEADS // GROUP) + head
            k = load_rows(keys + slot * KEY, key <= last, KEY, KEY_WIDTH)
            v = load_rows(values + slot * VALUE, key <= last, VALUE, VALUE_WIDTH)
            scores, slope = _scores(q, k, key, tl.minimum(latest, last), earliest, scale, LIMITED, CAP)
            weights = tl.exp2(scores * (scale * LOG2_E) - normalizer[:, None])
            d_scores = weights * (tl.dot(d, tl.trans(v), input_precision="ieee") - mean[:, None]) * slope
            d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")
        last = parent
    store_rows(d_queries + at * KEY, valid, d_q * scale, KEY, KEY_WIDTH)


@Kernel
@triton.jit
def key_gradients(
    queries, keys, values, normalizers, d_out, means, d_keys, d_values, key_parts, value_parts, nodes, jobs, scale,
    LIMITED: tl.constexpr, CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE: tl.constexpr, VALUE_WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of keys and values.

    A job is a tile, a range of the queries that see it, and its part's first row or -1.
    """
    head, job = tl.program_id(0), jobs + tl.program_id(1) * 5
    line = tl.program_id(2) * TILE + tl.arange(0, TILE)
    key, begin, end, part = tl.load(job) + line, tl.load(job + 2), tl.load(job + 3), tl.load(job + 4)
    valid, slot = key < tl.load(job + 1), key.to(tl.int64) * (HEADS // GROUP) + head
    k = load_rows(keys + slot * KEY, valid, KEY, KEY_WIDTH)
    v = load_rows(values + slot * VALUE, valid, VALUE, VALUE_WIDTH)
    stop = tl.minimum(tl.load(nodes + key * _COLUMNS + _END, valid, 0), end)
    seen_by = tl.maximum(stop - key, 0).to(tl.uint32)
    position = tl.load(nodes + key * _COLUMNS + _POSITION, valid, 0)
    d_k, d_v = tl.zeros([TILE, KEY_WIDTH], tl.float32), tl.zeros([TILE, VALUE_WIDTH], tl.float32)
    for index in range(tl.cdiv(end - begin, STEP) * GROUP):
        token = begin + index // GROUP * STEP + tl.arange(0, STEP)
        at = token.to(tl.int64) * HEADS + head * GROUP + index % GROUP
        q = load_rows(queries + at * KEY, token < end, KEY, KEY_WIDTH)
        d = load_rows(d_out + at * VALUE, token < end, VALUE, VALUE_WIDTH)
        normalizer, mean = tl.load(normalizers + at, token < end, 0.0), tl.load(means + at, token < end, 0.0)
        if LIMITED:
            visible = token[None, :] < stop[:, None]
            visible &= tl.load(nodes + token * _COLUMNS + _LATEST, token < end, 0)[None, :] >= key[:, None]
            visible &= tl.load(nodes + token * _COLUMNS + _EARLIEST, token < end, 0)[None, :] <= position[:, None]
        else:
            visible = (token[None, :] - key[:, None]).to(tl.uint32) < seen_by[:, None]  # an earlier token wraps around
        scores, slope = capped(tl.dot(k, tl.trans(q), input_precision="ieee"), scale, CAP)
        weights = tl.exp2(tl.where(visible, scores, float("-inf")) * (scale * LOG2_E) - normalizer[None, :])
        d_v = tl.dot(weights.to(d.dtype), d, d_v, input_precision="ieee")
        d_scores = weights * (tl.dot(v, tl.trans(d), input_precision="ieee") - mean[None, :]) * slope
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision="ieee")
    if part < 0:
        store_rows(d_keys + slot * KEY, valid, d_k * scale, KEY, KEY_WIDTH)
        store_rows(d_values + slot * VALUE, valid, d_v, VALUE, VALUE_WIDTH)
    else:
        row = (part + line).to(tl.int64) * (HEADS // GROUP) + head
        store_rows(key_parts + row * KEY, valid, d_k * scale, KEY, KEY_WIDTH)
        store_rows(value_parts + row * VALUE, valid, d_v, VALUE, VALUE_WIDTH)


@Kernel
@triton.jit
def add_parts(gradients, parts, sums, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Add up the partial gradients of split jobs. A sum is a tile, its first part's row, and its number of parts."""
    entry, line = sums + tl.program_id(0) * 4, tl.program_id(1)
    token, column = tl.load(entry) + line, tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    if token < tl.load(entry + 1):
        total = tl.zeros([WIDTH], tl.float32)
        for index in range(tl.load(entry + 3)):
            row = tl.load(entry + 2) + index * tl.num_programs(1) + line
            total += tl.load(parts + row.to(tl.int64) * SIZE + column, column < SIZE, 0.0)
        tl.store(gradients + token.to(tl.int64) * SIZE + column, total, column < SIZE)
