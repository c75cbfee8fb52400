"""Triton kernels for a layer's linear projections: the product of a few rows, and the second half of a LoRA adapter."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from rlcore_fsdp.triton_launch import Kernel, await_inputs


@Kernel
@triton.jit(do_not_specialize=["count"])
def project_few(
    inputs, weight, bias, residual, out, count, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Multiply a few rows by a weight. With GATED, the weight has twice OUTPUTS rows, and SwiGLU follows."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    line = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if GATED:  # A gate and its value are neighbours in the tile.
        line = line // 2 % OUTPUTS + line % 2 * OUTPUTS
    else:
        line %= OUTPUTS
    await_inputs(OVERLAP)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, STEP):
        index = start + tl.arange(0, STEP)[None, :]
        x = tl.load(inputs + row[:, None] * INPUTS + index, row[:, None] < count, 0.0)
        w = tl.load(weight + line[:, None] * INPUTS + index)
        sums = tl.dot(x, tl.trans(w), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + line).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [ROWS, COLUMNS // 2, 2]))
        results = gate * tl.sigmoid(gate) * up
    else:
        results = sums
    column = tl.program_id(0) * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    at = row[:, None] * OUTPUTS + column
    mask = (row[:, None] < count) & (column < OUTPUTS)
    if residual is not None:
        results += tl.load(residual + at, mask, 0.0).to(tl.float32)
    tl.store(out + at, results, mask)


@Kernel
@triton.jit(do_not_specialize=["count"])
def add_adapters(
    joined, ups, residual, out, count, scale, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr, SECOND: tl.constexpr,
    THIRD: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Add each adapter's output to its projection's.

    A row of `joined` has the outputs of up to three projections, and then those of their A matrices. The second and
    the third projection start at the columns SECOND and THIRD. `ups` is their B matrices, one below the other.
    """
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    part = (first >= SECOND).to(tl.int32) + (first >= THIRD).to(tl.int32)
    narrow = joined + row * STRIDE + OUTPUTS + part * RANK
    await_inputs(OVERLAP)
    results = tl.load(joined + row * STRIDE + column[None, :], row < count, 0.0).to(tl.float32)
    if residual is not None:
        results += tl.load(residual + row * OUTPUTS + column[None, :], row < count, 0.0).to(tl.float32)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, RANK, STEP):
        index = start + tl.arange(0, STEP)[None, :]
        x = tl.load(narrow + index, (row < count) & (index < RANK), 0.0)
        w = tl.load(ups + column[:, None] * RANK + index, index < RANK, 0.0)
        sums = tl.dot(x, tl.trans(w), sums, input_precision="ieee")
    tl.store(out + row * OUTPUTS + column[None, :], results + scale * sums, row < count)
