"""The convolution and the scan, against a loop over each sequence's tokens in float64."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlcore_fsdp.needs import ScanShape
from rlcore_fsdp.packing import pack
from rlcore_fsdp.probe import attempt
from rlcore_fsdp.recurrent import trial, triton_convolution, triton_scan
from rlcore_fsdp.recurrent.plain import PlainCachedRecurrence, PlainRecurrence
from rlcore_fsdp.recurrent.triton_ops import TritonCachedRecurrence, TritonRecurrence, convolve_step, scan_step, settle

CPU = torch.device("cpu")
GPU = torch.device("cuda")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is then not interpreted")


def branching(count, longest):
    draw = np.random.default_rng(0)
    stems = [draw.integers(0, 1000, size) for size in (longest, 1)]
    stems += [np.append(stems[0][:shared], 1000) for shared in (1, 2, 64)]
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


class Steps:
    """The decoding kernels, behind the interface of the cached forms."""

    def __init__(self, slots, lengths, device):
        self.anchor = torch.zeros(16, dtype=torch.uint8, device=device)
        self.slots = torch.tensor(slots, dtype=torch.int32, device=device)

    def place(self, *pools):
        distances = [pool.data_ptr() - self.anchor.data_ptr() for pool in pools]
        return self.anchor, torch.tensor(distances, device=self.anchor.device), self.slots

    def convolve(self, pool, inputs, weight):
        steps = len(inputs) // len(self.slots)
        outputs = [convolve_step(*self.place(pool), inputs[step::steps], weight) for step in range(steps)]
        return torch.stack(outputs, 1).flatten(0, 1)

    def scan(self, pool, *inputs):
        """Take each run's tokens a step at a time, so that some updates are deferred, and then settle the states."""
        deferred = pool.new_zeros(len(pool), *ScanShape(1, *pool.shape[1:], False).deferred_updates)
        steps = len(inputs[0]) // len(self.slots)
        outputs = [
            scan_step(*self.place(pool, deferred), *(None if each is None else each[step::steps] for each in inputs))
            for step in range(steps)
        ]
        settle(pool, deferred, self.slots)
        return torch.stack(outputs, 1).flatten(0, 1)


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


@interpreted
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, (1, 2, 40, 24, True)),
        (torch.float32, (2, 2, 16, 16, False)),
        (torch.float16, (1, 1, 16, 16, True)),
    ],
)
def test_interpreted_scan(dtype, shape):
    assert_scans(TritonRecurrence, branching(0, 135)[:-1], 0, CPU, dtype, shape)


@interpreted
@pytest.mark.parametrize(("dtype", "channels", "width"), [(torch.float32, 136, 4), (torch.float16, 24, 2)])
def test_interpreted_convolution(dtype, channels, width):
    assert_convolves(TritonRecurrence, branching(3, 70), 2, CPU, dtype, channels, width)


@interpreted
@pytest.mark.parametrize(("has_betas", "width"), [(True, 4), (False, 3)])
@pytest.mark.parametrize(("kind", "lengths"), [(TritonCachedRecurrence, [2, 70, 1]), (Steps, [6, 6])])
def test_interpreted_cached(kind, lengths, has_betas, width):
    assert_cached(kind, lengths, CPU, torch.float32, (2, 4, 24, 40 if kind is Steps else 16, has_betas), 24, width)


@interpreted
def test_one_compilation_serves_every_tree():
    def layer(recurrence, queries, keys, values, log_decays, betas, weight):
        values = recurrence.convolve(values.flatten(1), weight).view_as(values)
        return recurrence.scan(queries, keys, values, log_decays, betas)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=False)
    for sequences in ([[1, 2]], [[1, 2, 3], [1, 2, 4], [1, 5], [6, 7], [6, 8]]):
        tree, _ = pack([np.array(sequence) for sequence in sequences])
        inputs = [each.contiguous() for each in scan_inputs(len(tree), CPU, torch.float32, 1, 1, 16, 16, True)]

        def call(*inputs, tree=tree):
            for each in inputs[:5]:
                torch._dynamo.maybe_mark_dynamic(each, 0)
            return compiled(TritonRecurrence(tree, CPU), *inputs)

        with torch._dynamo.config.patch(error_on_recompile=True):
            found = results(call, [*inputs, random(16, 3)])
        expected = results(functools.partial(layer, PlainRecurrence(tree, CPU)), [*inputs, random(16, 3)])
        torch.testing.assert_close(found, expected)


def spoil(monkeypatch, module, index):
    """Makes a few values of one gradient 1% too large."""
    right = module._gradients

    def wrong(*inputs):
        gradients = right(*inputs)
        gradients[index].view(-1)[32:48] *= 1.01
        return gradients

    monkeypatch.setattr(module, "_gradients", wrong)


@interpreted
def test_the_scans_trial_rejects_a_wrong_gradient(monkeypatch):
    with torch.no_grad():
        assert trial.scan_is_right(CPU, torch.float32, 1, 1, 16, 16, True)
    spoil(monkeypatch, triton_scan, 3)
    assert not trial.scan_is_right.__wrapped__(CPU, torch.float32, 1, 1, 16, 16, True)


@interpreted
def test_the_convolutions_trial_rejects_a_wrong_gradient(monkeypatch):
    with torch.inference_mode():
        assert trial.convolution_is_right(CPU, torch.float32, 16, 3)
    spoil(monkeypatch, triton_convolution, 1)
    assert not trial.convolution_is_right.__wrapped__(CPU, torch.float32, 16, 3)


@interpreted
def test_the_trial_rejects_a_kernel_that_cannot_be_launched(monkeypatch, caplog):
    monkeypatch.setitem(triton_convolution._FORWARD, "BLOCK", 48)  # not a power of two
    assert not trial.convolution_is_right.__wrapped__(CPU, torch.float32, 16, 3)
    assert "do not run at this model's shape" in caplog.text


@interpreted
def test_a_full_gpu_is_no_verdict_on_the_kernel_or_the_model(monkeypatch):
    def raising(error):
        def fail(*inputs):
            raise error

        return fail

    monkeypatch.setattr(trial.TritonRecurrence, "convolve", raising(torch.OutOfMemoryError("CUDA out of memory.")))
    with pytest.raises(torch.OutOfMemoryError):
        trial.convolution_is_right.__wrapped__(CPU, torch.float32, 16, 3)
    with pytest.raises(torch.OutOfMemoryError):
        attempt(raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "shape", "channels", "width"),
    [
        (torch.bfloat16, (16, 16, 128, 128, True), 6144, 4),
        (torch.bfloat16, (16, 48, 128, 128, True), 10240, 4),
        (torch.bfloat16, (8, 64, 128, 64, False), 6144, 4),
        (torch.bfloat16, (8, 128, 128, 80, False), 2048, 3),
        (torch.bfloat16, (2, 4, 16, 16, True), 128, 4),
        (torch.bfloat16, (2, 2, 32, 32, True), 192, 4),
        (torch.float16, (4, 4, 96, 192, True), 1536, 4),
        (torch.float32, (2, 4, 128, 128, True), 1000, 2),
        (torch.float32, (2, 4, 16, 16, False), 128, 4),
    ],
)
def test_on_a_gpu_and_bit_for_bit_again(dtype, shape, channels, width):
    assert trial.scan_is_right(GPU, dtype, *shape)
    assert trial.convolution_is_right(GPU, dtype, channels, width)
    found, again = assert_scans(TritonRecurrence, branching(4, 200), 2, GPU, dtype, shape)
    assert all(map(torch.equal, found, again()))
    found, again = assert_convolves(TritonRecurrence, branching(4, 200), 2, GPU, dtype, channels, width)
    assert all(map(torch.equal, found, again()))
    assert_cached(TritonCachedRecurrence, [2, 130, 1, 64], GPU, dtype, shape, channels, width)
    assert_cached(Steps, [11, 11, 11], GPU, dtype, shape, channels, width)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 16, 128, 128, True), (16, 32, 128, 128, True), (8, 64, 128, 64, False)])
def test_a_full_gpu_repeats_its_results(shape):
    tree, _ = pack([np.repeat([prompt, 10 + sample], [128, 512]) for prompt in range(4) for sample in range(8)])
    recurrence = TritonRecurrence(tree, GPU)
    inputs = [each.requires_grad_() for each in scan_inputs(len(tree), GPU, torch.bfloat16, *shape)]

    def run():
        out = recurrence.scan(*inputs[:4], inputs[4] if shape[4] else None)
        return out, *torch.autograd.grad(out, inputs, out)

    first = run()
    for _ in range(20):
        assert all(map(torch.equal, first, run()))
