"""Two Triton kernels decode: one attends to a prompt for all its samples, and one to a sample's own tokens.

Both keep a running softmax as (top, total, sums): the highest score so far in base 2, and the weights and the
weighted values, each added up relative to that score. With OVERLAP, the second kernel runs beside the first, which
has awaited their common inputs, and waits for it only to read its results.
Under a sliding window, a span's pages are a ring of `ring` pages. Without one, `ring` is None.

With FP8, the pages hold e4m3 codes. Their scales multiply the scores and the weights, which are fewer than the codes.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.native.triton_fp8 import from_codes, quantise, to_codes
from rlcore_fsdp.triton_launch import Kernel, await_inputs
from rlcore_fsdp.triton_rows import LOG2_E, capped, load_rows, softmax_step, store_rows


@triton.jit
def _pools(anchor, distances, FP8: tl.constexpr):
    if FP8:  # A division by 1 would be folded away with its hint, and the pages would be read a byte at a time.
        codes = anchor.to(tl.pointer_type(tl.uint8))
        keys = codes + tl.multiple_of(tl.load(distances), 16)
        values = codes + tl.multiple_of(tl.load(distances + 1), 16)
    else:
        ITEM: tl.constexpr = anchor.dtype.element_ty.primitive_bitwidth // 8
        keys = anchor + tl.multiple_of(tl.load(distances) // ITEM, 16 // ITEM)
        values = anchor + tl.multiple_of(tl.load(distances + 1) // ITEM, 16 // ITEM)
    return keys, values


@triton.jit
def _scales(anchor, distances, head, PAGE: tl.constexpr):
    """Return where a head's scales start in page 0: those of PAGE keys, and then those of PAGE values."""
    return anchor.to(tl.pointer_type(tl.float32)) + tl.multiple_of(tl.load(distances + 2) // 4, 4) + head * 2 * PAGE


@triton.jit
def scan_pages(
    q, top, total, sums, keys, values, scales, pages, ring, begin, end, earliest, scale, CAP: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Add tokens `begin` to `end` of a span, STEP at a time. Under a window, a row sees none before its `earliest`."""
    for start in range(begin // STEP * STEP, end, STEP):
        index = start + tl.arange(0, STEP)
        page = tl.load(pages + (start // PAGE if ring is None else start // PAGE % ring))
        slots = (page.to(tl.int64) * PAGE + start % PAGE + tl.arange(0, STEP)) * HEADS
        k = load_rows(keys + slots * KEY, index < end, KEY, KEY_WIDTH)
        v = load_rows(values + slots * VALUE, index < end, VALUE, VALUE_WIDTH)
        if scales is not None:
            k = from_codes(k, q.dtype)
            v = from_codes(v, q.dtype)
            # These loads stay inside the page. Past `end` a scale can be NaN, so tl.where follows both uses.
            own_scales = scales + page.to(tl.int64) * HEADS * 2 * PAGE + start % PAGE + tl.arange(0, STEP)
            key_scales = tl.load(own_scales)
            value_scales = tl.load(own_scales + PAGE)
        visible = index[None, :] < end
        if ring is not None:
            visible &= index[None, :] >= earliest[:, None]
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        if scales is not None:
            products *= key_scales[None, :]
        products = tl.where(visible, capped(products, scale, CAP)[0], float("-inf"))
        weights, shrink, top, total = softmax_step(products, scale * LOG2_E, top, total)
        if scales is not None:
            weights = tl.where(visible, weights * value_scales[None, :], 0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
    return top, total, sums


@Kernel
@triton.jit(do_not_specialize=["ring"])
def attend_to_prompts(
    queries, part_sums, part_stats, anchor, distances, rows, tiles, tile_count, pages, ring, scale, CAP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, PAGE: tl.constexpr, PARTS: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """Each key head's programs share the tiles. A tile is some rows with one prompt, and a part of that prompt."""
    head = tl.program_id(0)
    for index in range(tl.program_id(1), tl.load(tile_count), tl.num_programs(1)):
        tile = tiles + index * 6
        line = tl.arange(0, LINES)
        valid, row = line < tl.load(tile + 1) * GROUP, tl.load(tile) + line // GROUP
        at = (row * HEADS + head) * GROUP + line % GROUP
        earliest = tl.load(rows + row * 6, valid, 2**30)
        keys, values = _pools(anchor, distances, FP8)
        table = pages + tl.load(tile + 2)
        begin, end = tl.maximum(tl.load(tile + 3), tl.min(earliest)), tl.load(tile + 4)
        await_inputs(OVERLAP)  # The tables were uploaded before the step began.
        top, total, sums = scan_pages(
            load_rows(queries + at * KEY, valid, KEY, KEY_WIDTH), tl.full([LINES], -1e30, tl.float32),
            tl.zeros([LINES], tl.float32), tl.zeros([LINES, VALUE_WIDTH], tl.float32),
            keys + head * KEY, values + head * VALUE, _scales(anchor, distances, head, PAGE) if FP8 else None,
            table, ring, begin, end, earliest, scale, CAP, HEADS, KEY, KEY_WIDTH, VALUE, VALUE_WIDTH, PAGE, STEP,
        )  # fmt: skip
        at = at * PARTS + tl.load(tile + 5)
        store_rows(part_sums + at * VALUE, valid, sums, VALUE, VALUE_WIDTH)
        tl.store(part_stats + at * 2, top, valid)
        tl.store(part_stats + at * 2 + 1, total, valid)
    await_inputs(OVERLAP)  # A program without a tile must not let the next kernel start early either.


@Kernel
@triton.jit(do_not_specialize=["ring"])
def attend_to_own(
    queries, new_keys, new_values, sinks, out, part_sums, part_stats, anchor, distances, rows, pages, ring, scale,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE: tl.constexpr, VALUE_WIDTH: tl.constexpr, PAGE: tl.constexpr, PARTS: tl.constexpr, LINES: tl.constexpr,
    STEP: tl.constexpr, OVERLAP: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """Each program handles one KV head of one row. It caches the new token, and merges in the prompt's parts."""
    head, row = tl.program_id(0), tl.program_id(1)
    earlier, table, parts = tl.load(rows + row * 6 + 1), tl.load(rows + row * 6 + 2), tl.load(rows + row * 6 + 3)
    line, once = tl.arange(0, LINES), tl.arange(0, 1)
    valid, at = line < GROUP, (row * HEADS + head) * GROUP + line
    q = load_rows(queries + at * KEY, valid, KEY, KEY_WIDTH)
    k = load_rows(new_keys + (row * HEADS + head + once) * KEY, once == 0, KEY, KEY_WIDTH)
    v = load_rows(new_values + (row * HEADS + head + once) * VALUE, once == 0, VALUE, VALUE_WIDTH)
    keys, values = _pools(anchor, distances, FP8)
    keys, values = keys + head * KEY, values + head * VALUE
    page = tl.load(pages + table + (earlier // PAGE if ring is None else earlier // PAGE % ring))
    if FP8:  # The token attends to its own key and value as later tokens will find them.
        scales = _scales(anchor, distances, head, PAGE)
        exact_k, key_scale = quantise(k)
        exact_v, value_scale = quantise(v)
        k = exact_k * key_scale[:, None]
        v = exact_v * value_scale[:, None]

    earliest = tl.load(rows + row * 6 + 4)
    own_score = capped(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1), scale, CAP)[0] * (scale * LOG2_E)
    top, total, sums = scan_pages(
        q, own_score, tl.full([LINES], 1.0, tl.float32), tl.zeros([LINES, VALUE_WIDTH], tl.float32) + v.to(tl.float32),
        keys, values, scales if FP8 else None, pages + table, ring, earliest, earlier,
        tl.full([LINES], 0, tl.int32) + earliest, scale, CAP, HEADS, KEY, KEY_WIDTH, VALUE, VALUE_WIDTH, PAGE, STEP,
    )  # fmt: skip
    if FP8:
        k = to_codes(exact_k)
        v = to_codes(exact_v)
        own_scales = scales + page.to(tl.int64) * HEADS * 2 * PAGE + earlier % PAGE + once
        tl.store(own_scales, key_scale)
        tl.store(own_scales + PAGE, value_scale)
    slot = (page.to(tl.int64) * PAGE + earlier % PAGE + once) * HEADS
    store_rows(keys + slot * KEY, once == 0, k, KEY, KEY_WIDTH)
    store_rows(values + slot * VALUE, once == 0, v, VALUE, VALUE_WIDTH)

    await_inputs(OVERLAP)
    for part in range(parts):
        part_top = tl.load(part_stats + (at * PARTS + part) * 2, valid, 0.0)
        higher = tl.maximum(top, part_top)
        weight, shrink = tl.exp2(part_top - higher), tl.exp2(top - higher)
        total = total * shrink + weight * tl.load(part_stats + (at * PARTS + part) * 2 + 1, valid, 0.0)
        added = load_rows(part_sums + (at * PARTS + part) * VALUE, valid, VALUE, VALUE_WIDTH)
        sums = sums * shrink[:, None] + weight[:, None] * added
        top = higher
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head * GROUP + line, valid, 0.0).to(tl.float32) * LOG2_E - top)
    store_rows(out + at * VALUE, valid, (sums / total[:, None]).to(out.dtype.element_ty), VALUE, VALUE_WIDTH)
