"""Attention over a tree and its gradients, against each sequence's own in float64. Without a GPU, interpreted."""

import numpy as np
import pytest
import torch

from rlcore_fsdp import triton_attention
from rlcore_fsdp.packing import pack
from rlcore_fsdp.triton_attention import TritonAttention


def branching(count, longest):
    draw = np.random.default_rng(0)
    stems = [draw.integers(0, 1000, size) for size in (longest, 1)]
    for _ in range(count):  # each branches off an earlier one, to any depth
        stem = stems[draw.integers(len(stems))]
        stems.append(np.append(stem[: draw.integers(len(stem)) + 1], draw.integers(0, 3, draw.integers(longest))))
    return stems


def plain(queries, keys, values, scale, window):
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    distance = torch.arange(len(keys), device=keys.device)[:, None] - torch.arange(len(keys), device=keys.device)
    hidden = (distance < 0) | (distance >= (window or len(keys)))
    weights = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).masked_fill(hidden, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, values)


def assert_agrees(sequences, device, dtype, heads, key_heads, key, value, window):
    tree, paths = pack(sequences)
    paths += [[node] for node in range(len(tree), len(tree) + 2)]
    tree, draw = tree.padded(len(tree) + 2), torch.Generator().manual_seed(0)
    shapes = (heads, key), (key_heads, key), (key_heads, value), (heads, value)
    *inputs, d_out = (torch.randn(len(tree), *shape, generator=draw).to(device, dtype) for shape in shapes)

    def results(attend, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, d_out.to(dtype))

    def by_sequence(*heads):
        out = torch.zeros_like(d_out, dtype=torch.float64)
        for path in paths:
            out[path] = plain(*(each[path] for each in heads), 0.15, window)
        return out

    def as_tree(*heads):
        attention = TritonAttention(tree, torch.device(device), window)
        return attention(*(each.transpose(0, 1)[None] for each in heads), 0.15)[0]

    found, tolerance = results(as_tree, dtype), max(2 * torch.finfo(dtype).eps, 1e-5)
    for own, expected in zip(found, results(by_sequence, torch.float64), strict=True):
        errors, sizes = ((each.double()).flatten(1).norm(dim=1) for each in (own - expected, expected))
        assert (errors <= tolerance * (sizes + sizes.mean())).all()  # token by token
    return found, lambda: results(as_tree, dtype)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is then not interpreted")
@pytest.mark.parametrize(
    ("dtype", "shape", "window"),
    [(torch.float32, (3, 1, 24, 16), None), (torch.float32, (1, 1, 16, 16), 20), (torch.float16, (4, 2, 16, 16), 70)],
)
def test_interpreted(monkeypatch, dtype, shape, window):
    monkeypatch.setattr(triton_attention, "_SHORTEST_JOB", 128)
    assert_agrees(branching(6, 140), "cpu", dtype, *shape, window)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "shape", "window"),
    [
        (torch.bfloat16, (16, 8, 128, 128), None),
        (torch.bfloat16, (14, 2, 64, 64), 300),
        (torch.bfloat16, (4, 4, 192, 128), None),
        (torch.bfloat16, (4, 1, 256, 256), 512),
        (torch.float16, (8, 2, 96, 96), None),
        (torch.float32, (4, 2, 128, 128), 100),
    ],
)
def test_on_a_gpu_and_bit_for_bit_again(dtype, shape, window):
    found, again = assert_agrees(branching(24, 1500), "cuda", dtype, *shape, window)
    assert all(map(torch.equal, found, again()))
