"""Triton kernels for a depthwise causal convolution over a prefix tree, and for its gradients.

`taps` is [WIDTH, CHANNELS] in fp32, and its row d multiplies a token's ancestor at distance d. `nodes` has three
columns: each token's parent or -1, its position, and the end of its descendants. Nothing is added atomically.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _tile(CHANNELS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's tile, and its tokens and channels."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    tile = tl.program_id(0) // blocks
    return tile, tile * ROWS + tl.arange(0, ROWS), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _rows(tensor, token, valid, channel, CHANNELS: tl.constexpr):
    """Return the pointers and the mask of some tokens' channels."""
    pointers = tensor + token[:, None].to(tl.int64) * CHANNELS + channel[None, :]
    return pointers, valid[:, None] & (channel[None, :] < CHANNELS)


@triton.jit
def _load(tensor, token, valid, channel, CHANNELS: tl.constexpr):
    pointers, mask = _rows(tensor, token, valid, channel, CHANNELS)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def convolve(
    inputs, taps, out, nodes, tokens, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the weighted sum of each token and its nearest ancestors to `out`, for one tile."""
    _, token, channel = _tile(CHANNELS, ROWS, BLOCK)
    ancestor = tl.where(token < tokens, token, -1)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for distance in tl.static_range(WIDTH):
        tap = tl.load(taps + distance * CHANNELS + channel, channel < CHANNELS, 0.0)
        sums += tap[None, :] * _load(inputs, ancestor, ancestor >= 0, channel, CHANNELS)
        ancestor = tl.load(nodes + ancestor * 3, ancestor >= 0, -1)
    pointers, mask = _rows(out, token, token < tokens, channel, CHANNELS)
    tl.store(pointers, sums, mask)


@triton.jit(do_not_specialize=["tokens"])
def gradients(
    inputs, taps, d_out, d_inputs, d_taps, nodes, tokens, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`d_taps` gets a term from each tile. `d_inputs` is right except just before a fork."""
    tile, token, channel = _tile(CHANNELS, ROWS, BLOCK)
    d = _load(d_out, token, token < tokens, channel, CHANNELS)
    ancestor = tl.where(token < tokens, token, -1)
    for distance in tl.static_range(WIDTH):
        d_tap = tl.sum(d * _load(inputs, ancestor, ancestor >= 0, channel, CHANNELS), 0)
        tl.store(d_taps + (tile.to(tl.int64) * WIDTH + distance) * CHANNELS + channel, d_tap, channel < CHANNELS)
        ancestor = tl.load(nodes + ancestor * 3, ancestor >= 0, -1)

    end = tl.load(nodes + token * 3 + 2, token < tokens, 0)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for distance in tl.static_range(WIDTH):
        tap = tl.load(taps + distance * CHANNELS + channel, channel < CHANNELS, 0.0)
        sums += tap[None, :] * _load(d_out, token + distance, token + distance < end, channel, CHANNELS)
    pointers, mask = _rows(d_inputs, token, token < tokens, channel, CHANNELS)
    tl.store(pointers, sums, mask)


@triton.jit
def gradients_at_forks(
    taps, d_out, d_inputs, nodes, forks, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Overwrites `d_inputs` for a fork's token or a near ancestor. Programs that share a token write the same sum."""
    channel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    valid = channel < CHANNELS
    token = tl.load(forks + tl.program_id(0))
    for _ in range(tl.program_id(1)):
        parent = tl.load(nodes + token * 3)
        token = tl.where(parent < 0, token, parent)
    position = tl.load(nodes + token * 3 + 1)
    end = tl.load(nodes + token * 3 + 2)
    sums = tl.zeros([BLOCK], tl.float32)
    descendant = token
    while descendant < end:
        distance = tl.load(nodes + descendant * 3 + 1) - position
        tap = tl.load(taps + distance * CHANNELS + channel, valid, 0.0)
        sums += tap * tl.load(d_out + descendant.to(tl.int64) * CHANNELS + channel, valid, 0.0).to(tl.float32)
        # At the convolution's reach, skip all that lies below.
        descendant = tl.where(distance < WIDTH - 1, descendant + 1, tl.load(nodes + descendant * 3 + 2))
    tl.store(d_inputs + token.to(tl.int64) * CHANNELS + channel, sums, valid)
