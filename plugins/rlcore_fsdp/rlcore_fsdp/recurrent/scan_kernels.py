"""Triton kernels for the scan that plain.py defines, and for its gradients.

For a chunk with the state S before it, and with a row for each token in Q, K, V and U:

    U = inverse @ (beta * (V - from_start * (K @ S)))     or U = V without DELTA
    out = from_start * (Q @ S) + scores @ U
    the next S = from_start[-1] * S + K^T @ (to_end * U)

`prepare` computes what does not depend on S, and `walk` carries S through the chunks. `walk_back` carries the gradient
of S the other way, and `gradients` finishes each chunk on its own. Nothing is added atomically, so results repeat.
The tables are those of triton_scan.py.

Only loaded blocks are transposed, because Triton 3.4 to 3.7.0 can miscompile the transpose of a product on Hopper.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.recurrent.chunks import CHUNK

_CHUNK = tl.constexpr(CHUNK)
_HALVINGS = tl.constexpr(CHUNK.bit_length() - 1)


@triton.jit
def _dot(left, right, sums=None):
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def _block(tensor, rows, valid, columns, SIZE: tl.constexpr):
    """The pointers and the mask of a block in a tensor whose rows have SIZE values."""
    return tensor + rows[:, None] * SIZE + columns[None, :], valid[:, None] & (columns[None, :] < SIZE)


@triton.jit
def _load(tensor, rows, valid, columns, SIZE: tl.constexpr):
    pointers, mask = _block(tensor, rows, valid, columns, SIZE)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(tensor, rows, valid, columns, SIZE: tl.constexpr, data):
    pointers, mask = _block(tensor, rows, valid, columns, SIZE)
    tl.store(pointers, data, mask)


@triton.jit
def _square(tensor, chunk_head):
    line = tl.arange(0, _CHUNK)
    return tensor + chunk_head * (_CHUNK * _CHUNK) + line[:, None] * _CHUNK + line[None, :]


@triton.jit
def _gates(gates, chunk_head):
    """A chunk's from_start and to_end as columns, its betas, and the decay over all of it."""
    first = gates + chunk_head * (3 * _CHUNK)
    at = first + tl.arange(0, _CHUNK)
    whole = tl.load(first + _CHUNK - 1)
    return tl.load(at)[:, None], tl.load(at + _CHUNK)[:, None], tl.load(at + 2 * _CHUNK), whole


@triton.jit
def _decays(sums, TRANSPOSED: tl.constexpr):
    """[i, j] is the decay from token j to token i, or 0 where j > i. `sums` are running sums of log decays in fp64."""
    # After a fast decay the sums are large, and one fp32 number would lose the digits of the slow decays that follow.
    high = sums.to(tl.float32)
    low = (sums - high.to(tl.float64)).to(tl.float32)
    spans = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    line = tl.arange(0, _CHUNK)
    if TRANSPOSED:
        return tl.exp(tl.where(line[:, None] <= line[None, :], -spans, float("-inf")))
    else:
        return tl.exp(tl.where(line[:, None] >= line[None, :], spans, float("-inf")))


@triton.jit
def _invert(lower, DTYPE: tl.constexpr):
    """The inverse of the identity plus the part of `lower` below the diagonal, by blocks that double in size."""
    rows = tl.arange(0, _CHUNK)[:, None]
    columns = tl.arange(0, _CHUNK)[None, :]
    apart = tl.where(rows >= columns, rows ^ columns, -1)  # its highest bit is the level at which an entry joins
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, _HALVINGS):
        corners = tl.where(apart >> level == 1, -lower, 0.0).to(DTYPE)
        blocks = inverse.to(DTYPE)
        inverse = _dot(_dot(blocks, corners).to(DTYPE), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize_on_alignment=["log_decays", "betas"])
def prepare(
    queries, keys, log_decays, betas, scores, inverses, gates, chunks, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute the scores, gates and inverse of one chunk and head, which do not depend on the state."""
    chunk_head = tl.program_id(0).to(tl.int64)
    chunk = chunks + chunk_head // HEADS * 2
    line = tl.arange(0, _CHUNK)
    token = tl.load(chunk) + line
    valid = token < tl.load(chunk + 1)
    at = token.to(tl.int64) * HEADS + chunk_head % HEADS
    key_at = token.to(tl.int64) * (HEADS // GROUP) + chunk_head % HEADS // GROUP

    qk = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    kk = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    for first in range(0, KEY, KEY_BLOCK):
        k = _load(keys, key_at, valid, first + tl.arange(0, KEY_BLOCK), KEY)
        qk = _dot(_load(queries, key_at, valid, first + tl.arange(0, KEY_BLOCK), KEY), tl.trans(k), qk)
        if DELTA:
            kk = _dot(k, tl.trans(k), kk)

    g = tl.load(log_decays + at, valid, 0.0).to(tl.float64)
    sums = tl.cumsum(g, 0)
    own_gates = gates + chunk_head * (3 * _CHUNK) + line
    tl.store(own_gates, tl.exp(sums.to(tl.float32)))
    tl.store(own_gates + _CHUNK, tl.exp((tl.sum(g) - sums).to(tl.float32)))
    decays = _decays(sums, False)
    tl.store(_square(scores, chunk_head), qk * decays)
    if DELTA:
        beta = tl.load(betas + at, valid, 0.0)
        tl.store(own_gates + 2 * _CHUNK, beta)
        # With keys of unit length these entries are near 1 at most, and fp16 has three more bits than bf16.
        inverse = _invert(kk * decays * beta[:, None], tl.float32 if keys.dtype.element_ty.is_fp32() else tl.float16)
        tl.store(_square(inverses, chunk_head), inverse)


@triton.jit
def _walker(VALUE: tl.constexpr, HEADS: tl.constexpr, VALUE_BLOCK: tl.constexpr):
    """A walking program's root, head and columns of the state."""
    blocks: tl.constexpr = (VALUE + VALUE_BLOCK - 1) // VALUE_BLOCK
    program = tl.program_id(0)
    columns = program % blocks * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    return program // blocks // HEADS, program // blocks % HEADS, columns


@triton.jit
def _slot(pool, slot, head, dims, columns, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr):
    """The pointers and the mask of a block of a state. All of slot -1 is masked."""
    rows = (slot.to(tl.int64) * HEADS + head) * KEY + dims
    return _block(pool, rows, dims < tl.where(slot < 0, 0, KEY), columns, VALUE)


@triton.jit
def walk(
    queries, keys, values, scores, inverses, gates, pool, out, states, stretches, roots, HEADS: tl.constexpr,
    GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, FOR_GRADIENTS: tl.constexpr,
):  # fmt: skip
    """Carry the state through a tree's chunks, and write the outputs.

    With FOR_GRADIENTS, it instead writes the state before each chunk to `states`, and with DELTA it writes U to `out`.
    """
    root, head, columns = _walker(VALUE, HEADS, VALUE_BLOCK)
    dims = tl.arange(0, KEY_WIDTH)
    for index in range(tl.load(roots + root), tl.load(roots + root + 1)):
        stretch = stretches + index * 5
        start, stop, first_chunk = tl.load(stretch), tl.load(stretch + 1), tl.load(stretch + 2).to(tl.int64)
        source, has_source = _slot(pool, tl.load(stretch + 3), head, dims, columns, HEADS, KEY, VALUE)
        state = tl.load(source, has_source, 0.0)
        for step in range(tl.cdiv(stop - start, _CHUNK)):
            chunk_head = (first_chunk + step) * HEADS + head
            token = start + step * _CHUNK + tl.arange(0, _CHUNK)
            valid = token < stop
            at = token.to(tl.int64) * HEADS + head
            key_at = token.to(tl.int64) * (HEADS // GROUP) + head // GROUP
            from_start, to_end, beta, whole = _gates(gates, chunk_head)
            k = _load(keys, key_at, valid, dims, KEY)
            u = _load(values, at, valid, columns, VALUE)
            s = state.to(k.dtype)
            if DELTA:
                errors = beta[:, None] * (u - from_start * _dot(k, s))
                u = _dot(tl.load(_square(inverses, chunk_head)), errors.to(k.dtype))
            if FOR_GRADIENTS:
                _store(states, chunk_head * KEY + dims, dims < KEY, columns, VALUE, s)
                if DELTA:
                    _store(out, at, valid, columns, VALUE, u)
            else:
                read = from_start * _dot(_load(queries, key_at, valid, dims, KEY), s)
                _store(out, at, valid, columns, VALUE, _dot(tl.load(_square(scores, chunk_head)), u.to(k.dtype), read))
            state = _dot(tl.trans(k), (to_end * u).to(k.dtype), whole * state)
        target, has_target = _slot(pool, tl.load(stretch + 4), head, dims, columns, HEADS, KEY, VALUE)
        tl.store(target, state, has_target)
        tl.debug_barrier()  # other threads of this program may read that state next


@triton.jit
def walk_back(
    queries, keys, d_out, scores, inverses, gates, d_pool, d_values, d_errors, d_states, stretches, roots,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Carry the state's gradient backward through a tree's chunks.

    `d_states` is for the state after each chunk, and `d_errors` is for what `inverse` multiplies. `d_pool` starts as
    zeros.
    """
    root, head, columns = _walker(VALUE, HEADS, VALUE_BLOCK)
    dims = tl.arange(0, KEY_WIDTH)
    last = tl.load(roots + root + 1) - 1
    for index in range(last + 1 - tl.load(roots + root)):
        stretch = stretches + (last - index) * 5
        start, stop, first_chunk = tl.load(stretch), tl.load(stretch + 1), tl.load(stretch + 2).to(tl.int64)
        target, has_target = _slot(d_pool, tl.load(stretch + 4), head, dims, columns, HEADS, KEY, VALUE)
        d_state = tl.load(target, has_target, 0.0)
        steps = tl.cdiv(stop - start, _CHUNK)
        for done in range(steps):
            step = steps - 1 - done
            chunk_head = (first_chunk + step) * HEADS + head
            token = start + step * _CHUNK + tl.arange(0, _CHUNK)
            valid = token < stop
            at = token.to(tl.int64) * HEADS + head
            key_at = token.to(tl.int64) * (HEADS // GROUP) + head // GROUP
            from_start, to_end, beta, whole = _gates(gates, chunk_head)
            q = _load(queries, key_at, valid, dims, KEY)
            k = _load(keys, key_at, valid, dims, KEY)
            d = _load(d_out, at, valid, columns, VALUE)
            d_s = d_state.to(k.dtype)
            _store(d_states, chunk_head * KEY + dims, dims < KEY, columns, VALUE, d_s)
            d_v = _dot(tl.trans(tl.load(_square(scores, chunk_head))), d, to_end * _dot(k, d_s))
            d_state = _dot(tl.trans(q), (from_start * d).to(k.dtype), whole * d_state)
            if DELTA:
                d_error = _dot(tl.trans(tl.load(_square(inverses, chunk_head))), d_v.to(k.dtype))
                _store(d_errors, at, valid, columns, VALUE, d_error)
                d_v = beta[:, None] * d_error
                d_state = _dot(tl.trans(k), (-from_start * d_v).to(k.dtype), d_state)
            _store(d_values, at, valid, columns, VALUE, d_v)
        source, has_source = _slot(d_pool, tl.load(stretch + 3), head, dims, columns, HEADS, KEY, VALUE)
        tl.store(source, tl.load(source, has_source, 0.0) + d_state, has_source)
        tl.debug_barrier()  # other threads of this program may read that sum next


@triton.jit
def _products(left, left_rows, left_valid, right, right_rows, right_valid, VALUE: tl.constexpr, BLOCK: tl.constexpr):
    """The inner product of each of some rows of `left` with each of some rows of `right`."""
    sums = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for first in range(0, VALUE, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        block = _load(right, right_rows, right_valid, columns, VALUE)
        sums = _dot(_load(left, left_rows, left_valid, columns, VALUE), tl.trans(block), sums)
    return sums


@triton.jit
def _inner(left, right, rows, valid, VALUE: tl.constexpr, BLOCK: tl.constexpr):
    """The inner products of the same rows of two tensors."""
    sums = tl.zeros([rows.shape[0], BLOCK], tl.float32)
    for first in range(0, VALUE, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        block = _load(right, rows, valid, columns, VALUE).to(tl.float32)
        sums += _load(left, rows, valid, columns, VALUE).to(tl.float32) * block
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize_on_alignment=["log_decays"])
def gradients(
    queries, keys, values, log_decays, gates, updates, states, d_out, d_errors, d_states, d_queries, d_keys,
    d_log_decays, d_betas, chunks, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Finish the gradients of one chunk, key head and block of K.

    `d_log_decays` and `d_betas` get a term from each block.
    """
    blocks: tl.constexpr = (KEY + KEY_BLOCK - 1) // KEY_BLOCK
    block = tl.program_id(0) % blocks
    key_head = tl.program_id(0) // blocks % (HEADS // GROUP)
    chunk = tl.program_id(0) // blocks // (HEADS // GROUP)
    line = tl.arange(0, _CHUNK)
    token = tl.load(chunks + chunk * 2) + line
    valid = token < tl.load(chunks + chunk * 2 + 1)
    key_at = token.to(tl.int64) * (HEADS // GROUP) + key_head
    dims = block * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
    is_below = line[:, None] > line[None, :]
    d_q = tl.zeros([_CHUNK, KEY_BLOCK], tl.float32)
    d_k = tl.zeros([_CHUNK, KEY_BLOCK], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        chunk_head = chunk.to(tl.int64) * HEADS + head
        at = token.to(tl.int64) * HEADS + head
        state_at = chunk_head * KEY + dims
        # Loaded for each head, or the compiler would keep their products in registers throughout.
        q = _load(queries, key_at, valid, dims, KEY)
        k = _load(keys, key_at, valid, dims, KEY)
        from_start, to_end, beta, whole = _gates(gates, chunk_head)
        sums = tl.cumsum(tl.load(log_decays + at, valid, 0.0).to(tl.float64), 0)

        # Through what tokens read from the state and write to it. `d_sums` is for the running sums of log decays.
        part = from_start * _products(d_out, at, valid, states, state_at, dims < KEY, VALUE, VALUE_BLOCK)
        d_q += part
        d_sums = tl.sum(part * q, 1)
        part = to_end * _products(updates, at, valid, d_states, state_at, dims < KEY, VALUE, VALUE_BLOCK)
        d_k += part
        d_log_to_end = tl.sum(part * k, 1)
        d_log_whole = whole * tl.sum(_inner(states, d_states, state_at, dims < KEY, VALUE, VALUE_BLOCK))
        if DELTA:
            part = -from_start * _products(d_errors, at, valid, states, state_at, dims < KEY, VALUE, VALUE_BLOCK)
            d_k += beta[:, None] * part
            d_beta = tl.sum(part * k, 1)
            d_sums += beta * d_beta
            if block == 0:
                d_beta += _inner(d_errors, values, at, valid, VALUE, VALUE_BLOCK)

        # Through each pair of tokens, first for the later one.
        decays = _decays(sums, False)
        pairs = decays * _products(d_out, at, valid, updates, at, valid, VALUE, VALUE_BLOCK)
        d_q = _dot(pairs.to(k.dtype), k, d_q)
        d_spans = tl.where(is_below, pairs * _dot(q, tl.trans(k)), 0.0)
        if DELTA:
            pairs = _products(d_errors, at, valid, updates, at, valid, VALUE, VALUE_BLOCK)
            pairs = tl.where(is_below, -decays * pairs, 0.0)
            d_k = _dot((beta[:, None] * pairs).to(k.dtype), k, d_k)
            pairs *= _dot(k, tl.trans(k))
            d_spans += beta[:, None] * pairs
            tl.store(d_betas + at * blocks + block, d_beta + tl.sum(pairs, 1), valid)
        d_sums += tl.sum(d_spans, 1) - tl.sum(d_spans, 0)
        # A token's log decay is in the running sums from that token on, and in to_end of the tokens before it.
        d_g = tl.sum(tl.where(line[:, None] >= line[None, :], d_sums[:, None], d_log_to_end[:, None]), 0)
        tl.store(d_log_decays + at * blocks + block, d_g + d_log_whole, valid)

        # Then for the earlier one.
        decays = _decays(sums, True)
        pairs = decays * _products(updates, at, valid, d_out, at, valid, VALUE, VALUE_BLOCK)
        d_k = _dot(pairs.to(k.dtype), q, d_k)
        if DELTA:
            pairs = decays * _products(updates, at, valid, d_errors, at, valid, VALUE, VALUE_BLOCK)
            pairs = tl.where(line[:, None] < line[None, :], -beta[None, :] * pairs, 0.0)
            d_k = _dot(pairs.to(k.dtype), k, d_k)
    _store(d_queries, key_at, valid, dims, KEY, d_q)
    _store(d_keys, key_at, valid, dims, KEY, d_k)
