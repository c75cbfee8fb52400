"""The convolution and the scan, against a loop over each sequence's tokens in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlcore_fsdp.packing import pack
from rlcore_fsdp.recurrent.plain import PlainCachedRecurrence, PlainRecurrence

CPU = torch.device("cpu")


def branching(count, longest):
    draw = np.random.default_rng(0)
    stems = [draw.integers(0, 1000, size) for size in (longest, 1)]
    stems += [np.append(stems[0][:shared], 1000) for shared in (1, 2, 2, 64)]
    for _ in range(count):  # each branches off an earlier one, to any depth
        stem = stems[draw.integers(len(stems))]
        stems.append(np.append(stem[: draw.integers(len(stem)) + 1], draw.integers(0, 3, draw.integers(longest))))
    return stems


def convolve_by_token(earlier, inputs, weight):
    outputs = []
    for token in inputs:
        window = torch.cat([earlier, token[None]])
        outputs.append((window * weight.T).sum(0))
        earlier = window[1:]
    return torch.stack(outputs), earlier


def scan_by_token(state, queries, keys, values, log_decays, betas=None):
    queries, keys = (each.repeat_interleave(values.shape[1] // keys.shape[1], 1) for each in (queries, keys))
    outputs = []
    for index, (q, k, update, g) in enumerate(zip(queries, keys, values, log_decays, strict=True)):
        state = g.exp()[:, None, None] * state
        if betas is not None:
            update = betas[index, :, None] * (update - (state * k[:, :, None]).sum(1))
        state = state + k[:, :, None] * update[:, None]
        outputs.append((state * q[:, :, None]).sum(1))
    return torch.stack(outputs), state


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 1000))


def scan_inputs(tokens, device, dtype, key_heads, heads, key, value, has_betas):
    """Views with gaps. The keys are alike, and the slow decays are broken by a few very fast ones."""
    queries, keys = F.normalize(random(tokens, key_heads, 2, key) + 0.5, dim=3).to(device, dtype).unbind(2)
    values = random(tokens, heads + 1, value).to(device, dtype)[:, 1:]
    rates, resets, betas = random(tokens, heads, 3).to(device).unbind(2)
    log_decays = torch.where(resets > 2.5, -50.0, -rates.exp() * torch.logspace(-2.5, 0, heads, device=device))
    return [queries, keys, values, log_decays, *([betas.sigmoid().to(dtype)] if has_betas else [])]


def assert_close(found, expected, dtype):
    """Row by row."""
    tolerance = max(3 * torch.finfo(dtype).eps, 5e-6)
    errors, sizes = (each.double().flatten(1).norm(dim=1) for each in (found - expected, expected))
    assert (errors <= tolerance * (sizes + sizes.mean())).all()


def results(operation, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = operation(*leaves)
    d_out = random(*out.shape).bfloat16().to(out)  # exact in every dtype
    return out, *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)


def assert_agrees(as_tree, by_path, paths, inputs):
    """Returns the output and the gradients."""

    def by_sequence(*inputs):
        rows = {}
        for path in paths:
            rows |= dict(zip(path, by_path(path, *inputs), strict=True))
        return torch.stack([rows[token] for token in range(len(rows))])

    found = results(as_tree, inputs)
    assert found[0].dtype == inputs[0].dtype
    for own, expected in zip(found, results(by_sequence, [each.double() for each in inputs]), strict=True):
        assert_close(own, expected, inputs[0].dtype)
    return found


def packed(sequences, padding):
    tree, paths = pack(sequences)
    paths = [path.tolist() for path in paths] + [[len(tree) + index] for index in range(padding)]
    return tree.padded(len(tree) + padding), paths


def assert_scans(kind, sequences, padding, device, dtype, shape):
    tree, paths = packed(sequences, padding)
    inputs = scan_inputs(len(tree), device, dtype, *shape)
    zeros = torch.zeros(shape[1:4], dtype=torch.float64, device=device)

    def as_tree(queries, keys, values, log_decays, betas=None):
        return kind(tree, device).scan(queries, keys, values, log_decays, betas)

    def by_path(path, *inputs):
        return scan_by_token(zeros, *(each[path] for each in inputs))[0]

    return assert_agrees(as_tree, by_path, paths, inputs), lambda: results(as_tree, inputs)


def assert_convolves(kind, sequences, padding, device, dtype, channels, width):
    tree, paths = packed(sequences, padding)
    inputs = [random(len(tree), channels + 16).to(device, dtype)[:, 16:], random(channels, width).to(device, dtype)]
    zeros = torch.zeros(width - 1, channels, dtype=torch.float64, device=device)
    as_tree = kind(tree, device).convolve

    def by_path(path, inputs, weight):
        return convolve_by_token(zeros, inputs[path], weight)[0]

    return assert_agrees(as_tree, by_path, paths, inputs), lambda: results(as_tree, inputs)


def assert_goes_on(operation, by_token, pool, slots, lengths, inputs, constants=()):
    """`operation` takes the pool and the inputs. Slots that no run has must stay as they are."""
    expected_pool = pool.double()
    expected = []
    for slot, *run in zip(slots, *(each.double().split(lengths) for each in inputs), strict=True):
        out, expected_pool[slot] = by_token(expected_pool[slot].clone(), *run, *constants)
        expected.append(out)
    assert_close(operation(pool, *inputs, *constants), torch.cat(expected), inputs[0].dtype)
    assert_close(pool, expected_pool, inputs[0].dtype)


def assert_cached(kind, lengths, device, dtype, shape, channels, width):
    slots = [5, 1, 4, 2][: len(lengths)]
    cached = kind(np.array(slots), np.array(lengths), device)

    def scan(pool, queries, keys, values, log_decays, betas=None):
        return cached.scan(pool, queries, keys, values, log_decays, betas)

    inputs = scan_inputs(sum(lengths), device, dtype, *shape)
    assert_goes_on(scan, scan_by_token, random(6, *shape[1:4]).to(device), slots, lengths, inputs)
    pool = random(6, width - 1, channels).to(device, dtype)
    inputs = [random(sum(lengths), channels + 16).to(device, dtype)[:, 16:]]
    weight = random(channels, width).to(device, dtype)
    assert_goes_on(cached.convolve, convolve_by_token, pool, slots, lengths, inputs, [weight])


@pytest.mark.parametrize("has_betas", [True, False])
@pytest.mark.parametrize(("sequences", "padding"), [(branching(4, 140), 2), ([np.array([7])], 0)])
def test_plain_scan(sequences, padding, has_betas):
    assert_scans(PlainRecurrence, sequences, padding, CPU, torch.float32, (2, 4, 16, 24, has_betas))


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize(("sequences", "padding"), [(branching(4, 140), 2), ([np.array([7])], 0)])
def test_plain_convolution(sequences, padding, width):
    assert_convolves(PlainRecurrence, sequences, padding, CPU, torch.float32, 24, width)


@pytest.mark.parametrize("has_betas", [True, False])
@pytest.mark.parametrize("lengths", [[2, 130, 1, 64], [1, 1, 1]])
def test_plain_cached(lengths, has_betas):
    assert_cached(PlainCachedRecurrence, lengths, CPU, torch.float32, (2, 4, 16, 24, has_betas), 24, 4)
