"""Draws tokens with two Triton kernels, by the method of sampling.py: first a block of tokens, then a token in it."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore_fsdp.native.sampling import BLOCK
from rlcore_fsdp.triton_launch import Kernel, await_inputs, cdiv, next_power_of_2

_BLOCKS_AT_ONCE = 32


def choose(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token and its log-probability for each row. `draws` is as in sampling.py."""
    rows, size = logits.shape
    blocks = cdiv(size, BLOCK)
    masses = logits.new_empty(rows, blocks)
    ids = logits.new_empty(rows, dtype=torch.long)
    logprobs = logits.new_empty(rows)
    _block_masses[cdiv(blocks, _BLOCKS_AT_ONCE), rows](logits, draws, masses, size, BLOCK, _BLOCKS_AT_ONCE)
    _choose[(rows,)](logits, draws, masses, ids, logprobs, size, BLOCK, next_power_of_2(blocks), num_warps=8)
    return ids, logprobs


@triton.jit
def _scores(logits, draws, row, tokens, SIZE: tl.constexpr):
    inverse = tl.load(draws + row * 3).to(tl.float32)
    return tl.load(logits + row.to(tl.int64) * SIZE + tokens, tokens < SIZE, float("-inf")) * inverse


@Kernel
@triton.jit
def _block_masses(
    logits, draws, masses, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr
):
    COUNT: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = tl.program_id(1)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    await_inputs(OVERLAP)
    scores = _scores(logits, draws, row, block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], SIZE)
    top = tl.maximum(tl.max(scores, 1), -3e38)  # Top-k can exclude a whole block.
    tl.store(masses + row * COUNT + block, top + tl.log(tl.sum(tl.exp(scores - top[:, None]), 1)), block < COUNT)


@triton.jit
def _draw(scores, uniform):
    """Invert the CDF. Return the index, which never has a score of minus infinity, and the scores' log-sum-exp."""
    index = tl.arange(0, scores.shape[0])
    top = tl.max(scores)
    weights = tl.exp(scores - top).to(tl.float64)
    total = tl.sum(weights)
    is_past = (tl.cumsum(weights, 0) > uniform * total) & (weights > 0)
    last = tl.max(tl.where(weights > 0, index, 0))  # This is the answer if rounding leaves no index past the draw.
    return tl.min(tl.where(is_past, index, last)), top + tl.log(total.to(tl.float32))


@Kernel
@triton.jit
def _choose(
    logits, draws, masses, ids, logprobs, SIZE: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    COUNT: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = tl.program_id(0)
    each = tl.arange(0, WIDTH)
    await_inputs(OVERLAP)
    own_masses = tl.load(masses + row * COUNT + each, each < COUNT, float("-inf"))
    block, normalizer = _draw(own_masses, tl.load(draws + row * 3 + 1))
    scores = _scores(logits, draws, row, block * BLOCK + tl.arange(0, BLOCK), SIZE)
    choice, _ = _draw(scores, tl.load(draws + row * 3 + 2))
    tl.store(ids + row, block * BLOCK + choice)
    tl.store(logprobs + row, tl.sum(tl.where(tl.arange(0, BLOCK) == choice, scores, 0.0)) - normalizer)
