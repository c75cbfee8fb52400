"""Attention over a tree and its gradients, against each sequence's own in float64. Without a GPU, interpreted."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlcore_fsdp import triton_attention
from rlcore_fsdp.attention import Softmax, Window
from rlcore_fsdp.packing import pack
from rlcore_fsdp.tree_attention import BlockedAttention
from rlcore_fsdp.triton_attention import TritonAttention


def branching(count, longest):
    draw = np.random.default_rng(0)
    stems = [draw.integers(0, 1000, size) for size in (longest, 1)]
    for _ in range(count):  # each branches off an earlier one, to any depth
        stem = stems[draw.integers(len(stems))]
        stems.append(np.append(stem[: draw.integers(len(stem)) + 1], draw.integers(0, 3, draw.integers(longest))))
    return stems


def plain(queries, keys, values, sinks, visible, cap):
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * 0.15
    powers = (cap * (scores / cap).tanh() if cap else scores).exp() * visible
    totals = powers.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", powers / totals, values)


def visibility(length, window, images):
    """`images` has each token's image, or -1."""
    query, key = torch.arange(length)[:, None], torch.arange(length)
    visible = (key <= query) | (window.whole_images & (images[query] == images[key]) & (images[key] >= 0))
    if window.is_chunk:
        return visible & (query // window.size == key // window.size)
    return visible & (query - key < (window.size or length))


def with_images(tree):
    """Of up to 90 tokens, one at the start of each stretch without a branch. Also each token's image, or -1."""
    ahead, images = np.zeros(len(tree), np.int64), torch.full((len(tree),), -1)
    starts = np.flatnonzero(np.diff(tree.ends, prepend=-1) != 0)
    for start, stop in zip(starts, [*starts[1:], len(tree)], strict=True):
        size = min(stop - start, 90)
        ahead[start : start + size] = np.arange(size)[::-1]
        images[start : start + size] = start
    return replace(tree, ahead=ahead), images


def assert_agrees(sequences, device, dtype, shape, window, cap=0.0, has_sinks=False, kind=TritonAttention):
    heads, key_heads, key, value = shape
    tree, paths = pack(sequences)
    paths += [[node] for node in range(len(tree), len(tree) + 2)]
    (tree, images), draw = with_images(tree.padded(len(tree) + 2)), torch.Generator().manual_seed(0)
    shapes = (heads, key), (key_heads, key), (key_heads, value), (heads, value)
    *inputs, d_out = (torch.randn(len(tree), *shape, generator=draw).to(device, dtype) for shape in shapes)
    if has_sinks:
        inputs.append((torch.randn(1, heads, generator=draw) + 2).to(device, dtype))

    def results(attend, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        out = attend(leaves[:3], leaves[3][0] if has_sinks else None)
        return out, *torch.autograd.grad(out, leaves, d_out.to(dtype))

    def by_sequence(heads, sinks):
        out = torch.zeros_like(d_out, dtype=torch.float64)
        for path in paths:
            visible = visibility(len(path), window, images[path]).to(device)
            out[path] = plain(*(each[path] for each in heads), sinks, visible, cap)
        return out

    def as_tree(heads, sinks):
        attention = kind(tree, torch.device(device), window)
        return attention(*(each.transpose(0, 1)[None] for each in heads), Softmax(0.15, cap, sinks))[0]

    found, tolerance = results(as_tree, dtype), max(2 * torch.finfo(dtype).eps, 1e-5)
    for own, expected in zip(found, results(by_sequence, torch.float64), strict=True):
        errors, sizes = ((each.double()).flatten(1).norm(dim=1) for each in (own - expected, expected))
        assert (errors <= tolerance * (sizes + sizes.mean())).all()  # token by token
    return found, lambda: results(as_tree, dtype)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is then not interpreted")
@pytest.mark.parametrize(
    ("dtype", "shape", "settings"),
    [
        (torch.float32, (3, 1, 24, 16), (Window(), 0.0, True)),
        (torch.float32, (1, 1, 16, 16), (Window(20, is_chunk=True), 0.5)),
        (torch.float16, (4, 2, 16, 16), (Window(70, whole_images=True),)),
    ],
)
def test_interpreted_and_in_plain_torch(monkeypatch, dtype, shape, settings):
    monkeypatch.setattr(triton_attention, "_SHORTEST_JOB", 128)
    assert_agrees(branching(6, 140), "cpu", dtype, shape, *settings)
    assert_agrees(branching(6, 140), "cpu", torch.float32, shape, *settings, kind=BlockedAttention)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "shape", "settings"),
    [
        (torch.bfloat16, (16, 8, 128, 128), (Window(),)),
        (torch.bfloat16, (14, 2, 64, 64), (Window(300),)),
        (torch.bfloat16, (16, 2, 64, 64), (Window(128), 0.0, True)),
        (torch.bfloat16, (4, 4, 192, 128), (Window(),)),
        (torch.bfloat16, (4, 1, 256, 256), (Window(512, whole_images=True), 2.0)),
        (torch.bfloat16, (4, 1, 512, 512), (Window(),)),
        (torch.float16, (8, 2, 96, 96), (Window(256, is_chunk=True),)),
        (torch.float32, (4, 2, 128, 128), (Window(100),)),
    ],
)
def test_on_a_gpu_and_bit_for_bit_again(dtype, shape, settings):
    found, again = assert_agrees(branching(24, 1500), "cuda", dtype, shape, *settings)
    assert all(map(torch.equal, found, again()))
