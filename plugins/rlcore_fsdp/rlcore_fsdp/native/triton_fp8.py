"""Rounds keys and values to the FP8 KV cache's format in Triton, with the same results as the plain torch in fp8.py."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore_fsdp.native import fp8
from rlcore_fsdp.triton_launch import Kernel
from rlcore_fsdp.triton_rows import load_rows, store_rows, width_of

_SCALE_PER_UNIT = tl.constexpr(fp8.SCALE_PER_UNIT)
_SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)
_HEADS_AT_ONCE = 16


def round_heads(keys: Tensor, values: Tensor) -> fp8.Rounded:
    """Round the keys and values of some tokens, in one launch."""
    tokens, heads, key = keys.shape
    value = values.shape[2]
    rounded = fp8.Rounded(
        keys.new_empty(keys.shape),
        values.new_empty(values.shape),
        keys.new_empty(keys.shape, dtype=torch.uint8),
        values.new_empty(values.shape, dtype=torch.uint8),
        keys.new_empty(tokens, heads, 2, dtype=torch.float32),
    )
    _round_heads[(triton.cdiv(tokens * heads, _HEADS_AT_ONCE),)](
        keys.contiguous(), values.contiguous(), *rounded, tokens * heads,
        key, width_of(key), value, width_of(value), _HEADS_AT_ONCE,
    )  # fmt: skip
    return rounded


@triton.jit
def quantise(heads):
    """Return each row's e4m3 values as fp32, and the rows' scales."""
    heads = heads.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(heads), 1) * _SCALE_PER_UNIT, _SMALLEST_SCALE)
    scaled = tl.div_rn(heads, scales[:, None])
    # Triton's own conversion rounds twice before Hopper, and wrongly in the interpreter, so it gets exact values only.
    # Adding a number whose last bit is worth one e4m3 step rounds to the nearest step, with ties to even.
    power = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
    return (scaled + large) - large, scales


@triton.jit
def to_codes(exact):
    """Return the bytes of values that e4m3 holds exactly."""
    return exact.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def from_codes(codes, dtype: tl.constexpr):
    """Return the e4m3 values of these bytes, which every compute dtype holds exactly."""
    # The way through fp32 avoids the GPU's slow instruction from fp16 to bf16.
    return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)


@Kernel
@triton.jit(do_not_specialize=["count"])
def _round_heads(
    keys, values, rounded_keys, rounded_values, key_codes, value_codes, scales, count, KEY: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE: tl.constexpr, VALUE_WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    _round_rows(keys, rounded_keys, key_codes, scales, row, row < count, KEY, KEY_WIDTH)
    _round_rows(values, rounded_values, value_codes, scales + 1, row, row < count, VALUE, VALUE_WIDTH)


@triton.jit
def _round_rows(heads, rounded, codes, scales, row, valid, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    exact, scale = quantise(load_rows(heads + row * SIZE, valid, SIZE, WIDTH))
    store_rows(rounded + row * SIZE, valid, (exact * scale[:, None]).to(rounded.dtype.element_ty), SIZE, WIDTH)
    store_rows(codes + row * SIZE, valid, to_codes(exact), SIZE, WIDTH)
    tl.store(scales + row * 2, scale, valid)
