"""Triton kernels for a mixture of experts.

A pair is a token and one of its experts, and has the index token * TOP + slot. Rows stay in that order. The products
reach them through `order`, which lists the pairs expert by expert, and `ends`, where each expert's pairs end in it.
A tensor with a SHARING of TOP has a row for each token, and one with a SHARING of 1 a row for each pair.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.triton_launch import Kernel, await_inputs


@Kernel
@triton.jit
def choose(
    logits, experts, weights, COUNT: tl.constexpr, WIDTH: tl.constexpr, TOP: tl.constexpr, TOP_WIDTH: tl.constexpr,
    NORMALISES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Choose a token's most probable experts under a softmax. Ties go to the lower index."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, WIDTH)
    slot = tl.arange(0, TOP_WIDTH)
    await_inputs(OVERLAP)
    scores = tl.load(logits + token * COUNT + expert, expert < COUNT, float("-inf")).to(tl.float32)
    masses = tl.exp(scores - tl.max(scores))
    total = tl.sum(masses)
    masses = tl.where(masses >= 0, masses, 0.0)  # Even NaN logits must choose experts that exist.
    chosen = tl.zeros([TOP_WIDTH], tl.int32)
    chosen_masses = tl.zeros([TOP_WIDTH], tl.float32)
    for index in range(TOP):
        mass, best = tl.max(masses, 0, return_indices=True)
        chosen = tl.where(slot == index, best, chosen)
        chosen_masses = tl.where(slot == index, mass, chosen_masses)
        masses = tl.where(expert == best, -1.0, masses)
    if NORMALISES:
        total = tl.sum(chosen_masses)
    tl.store(experts + token * TOP + slot, chosen, slot < TOP)
    tl.store(weights + token * TOP + slot, chosen_masses / total, slot < TOP)


@Kernel
@triton.jit
def choose_backward(
    logits, experts, d_weights, d_logits, COUNT: tl.constexpr, WIDTH: tl.constexpr, TOP: tl.constexpr,
    TOP_WIDTH: tl.constexpr, NORMALISES: tl.constexpr,
):  # fmt: skip
    """Compute the gradient of a token's logits. With NORMALISES, the softmax is over its chosen experts alone."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, WIDTH)
    slot = tl.arange(0, TOP_WIDTH)[:, None]
    is_chosen = tl.load(experts + token * TOP + slot, slot < TOP, -1) == expert[None, :]
    d = tl.sum(tl.where(is_chosen, tl.load(d_weights + token * TOP + slot, slot < TOP, 0.0).to(tl.float32), 0.0), 0)
    scores = tl.load(logits + token * COUNT + expert, expert < COUNT, float("-inf")).to(tl.float32)
    masses = tl.exp(scores - tl.max(scores))
    if NORMALISES:
        masses *= tl.sum(is_chosen.to(tl.float32), 0)
    weights = masses / tl.sum(masses)
    tl.store(d_logits + token * COUNT + expert, weights * (d - tl.sum(weights * d)), expert < COUNT)


@Kernel
@triton.jit(do_not_specialize=["count"])
def sort_pairs(experts, order, ends, count, STEP: tl.constexpr, OVERLAP: tl.constexpr):
    """List one expert's pairs, in a stable order."""
    expert = tl.program_id(0)
    await_inputs(OVERLAP)
    earlier = tl.zeros([STEP], tl.int32)
    for start in range(0, count, STEP):
        pair = start + tl.arange(0, STEP)
        earlier += (tl.load(experts + pair, pair < count, 2**30) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for start in range(0, count, STEP):
        pair = start + tl.arange(0, STEP)
        is_own = tl.load(experts + pair, pair < count, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, end)


@Kernel
@triton.jit
def multiply(
    rows, matrices, out, order, ends, SHARING: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply a tile of one expert's pairs by its matrix, which is [OUTPUTS, INPUTS], or the reverse if BACKWARD."""
    each = tl.arange(0, WIDTH)
    await_inputs(OVERLAP)
    stops = tl.load(ends + each, each < COUNT, 0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < COUNT), 0)
    tiles = tl.cdiv(stops - starts, ROWS)
    tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)  # For each expert, which of its tiles this would be.
    is_own = (tile >= 0) & (tile < tiles)
    stop = tl.sum(tl.where(is_own, stops, 0))
    if stop > 0:
        place = tl.sum(tl.where(is_own, starts + tile * ROWS, 0)) + tl.arange(0, ROWS)
        pair = tl.load(order + tl.minimum(place, stop - 1)).to(tl.int64)
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        matrices += tl.sum(tl.where(is_own, each, 0)).to(tl.int64) * INPUTS * OUTPUTS
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, STEP):
            index = start + tl.arange(0, STEP)
            x = tl.load(rows + (pair // SHARING * INPUTS)[:, None] + index[None, :])
            if BACKWARD:
                w = tl.load(matrices + index[:, None] * OUTPUTS + column[None, :])
            else:
                w = tl.load(matrices + index[:, None] + column[None, :] * INPUTS)
            sums = tl.dot(x, w, sums, input_precision="ieee")
        tl.store(out + pair[:, None] * OUTPUTS + column[None, :], sums, (place < stop)[:, None])


@Kernel
@triton.jit
def outer_products(
    d_out, inputs, total, order, ends, OUT_SHARING: tl.constexpr, IN_SHARING: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Compute a tile of the gradient of one expert's matrix. With ADDS, add it to what `total` holds."""
    expert = tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total += expert.to(tl.int64) * OUTPUTS * INPUTS + row[:, None] * INPUTS + column[None, :]
    stop = tl.load(ends + expert)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    if ADDS:
        sums = tl.load(total)
    for start in range(tl.load(ends + expert - 1, expert > 0, 0), stop, STEP):
        place = start + tl.arange(0, STEP)
        valid = (place < stop)[:, None]
        pair = tl.load(order + place, place < stop, 0).to(tl.int64)[:, None]
        d = tl.load(d_out + pair // OUT_SHARING * OUTPUTS + row[None, :], valid, 0.0)
        x = tl.load(inputs + pair // IN_SHARING * INPUTS + column[None, :], valid, 0.0)
        sums = tl.dot(tl.trans(d), x, sums, input_precision="ieee")
    tl.store(total, sums)


@Kernel
@triton.jit
def add_pairs(rows, residual, out, TOP: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr):
    """Add up the rows of a token's pairs, and any residual."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * STEP + tl.arange(0, STEP)
    await_inputs(OVERLAP)
    sums = tl.zeros([STEP], tl.float32)
    if residual is not None:
        sums += tl.load(residual + token * SIZE + column, column < SIZE, 0.0).to(tl.float32)
    for slot in tl.static_range(TOP):
        sums += tl.load(rows + (token * TOP + slot) * SIZE + column, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + column, sums, column < SIZE)
