"""torch_npu's ops under their real schemas and shape functions, with CPU kernels written from its documentation.

Each kernel asserts the documented limits, and that it returns what the real shape function says.
"""

import functools
import re
import sys
from collections import Counter
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from pathlib import Path
from unittest.mock import MagicMock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rlcore.builtin.devices import Cpu
from rlcore_ascend.device import Npu

WHEEL = Path(__file__).parents[4] / ".venv/torch-npu/torch_npu"
assert WHEEL.exists(), f"{WHEEL} is missing: run `make test`"
CALLS = Counter()
npu = torch.ops.npu


@dataclass
class NpuOnCpu(Npu):
    """The NPU's ops, on the host's memory and collectives."""

    collective_backend, visible_devices_variable, ray_resource, dtype = "gloo", None, "CPU", torch.float32
    available, peak_flops = staticmethod(Cpu.available), None
    activate, synchronize, memory, peak_memory = Cpu.activate, Cpu.synchronize, Cpu.memory, Cpu.peak_memory

    def prepare_backend(self, package):
        CALLS[package] += 1


def load_shape_functions():
    listed = (WHEEL / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    for schema in re.findall(r"func: (.*)", listed.partition("\ncustom:")[2].partition("\nquant:")[0]):
        LIBRARY.define(schema)
    names = [f"torch_npu{name}" for name in ("", ".utils._error_code", ".npu.utils", ".npu._backends")]
    sys.modules.update({name: MagicMock(get_soc_version=lambda: 220) for name in names})  # an Atlas A2
    spec = spec_from_file_location("npu_shapes", WHEEL / "op_plugin/meta/_meta_registrations.py")
    try:
        spec.loader.exec_module(module := module_from_spec(spec))
    finally:
        for name in names:
            del sys.modules[name]
    module.m_aten._destroy()  # its changes to torch's own ops would reach other tests
    return module


LIBRARY = torch.library.Library("npu", "DEF")
SHAPE_FUNCTIONS = load_shape_functions()


def kernel(function):
    """It computes in fp32, and returns the shape function's dtypes."""

    def run(*args, **kwargs):
        CALLS[function.__name__] += 1
        on_meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        expected = getattr(npu, function.__name__)(*on_meta[0], **on_meta[1])
        narrow = {t.dtype for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.is_floating_point()}
        assert len(narrow) == 1 or function.__name__.endswith(("_backward", "_grad")), "inputs must share a dtype"
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs))
        with torch.no_grad():
            found = tree_leaves(function(*args, **kwargs))
        results = []
        for index, wanted in enumerate(tree_leaves(expected)):
            if torch.is_tensor(wanted):
                value = found[index] if index < len(found) else torch.full(wanted.shape, torch.nan)
                assert value.shape == wanted.shape
                wanted = value.to(wanted.dtype).contiguous()
            results.append(wanted)
        return results[0] if torch.is_tensor(expected) else type(expected)(results)

    LIBRARY.impl(function.__name__, run, "CPU")
    return function


def derivative(backward):
    """Joins an op to its backward op, as torch_npu's library does for these."""

    def keep(ctx, inputs, output):
        ctx.others = [None if torch.is_tensor(each) else each for each in inputs]
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in (*inputs, *tree_leaves(output))))

    def run(ctx, gradient, *_):
        saved = ctx.saved_tensors
        inputs = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
        gradients = backward(gradient, saved[len(inputs) :], *inputs)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    torch.library.register_autograd(f"npu::npu_{backward.__name__}", run, setup_context=keep, lib=LIBRARY)


@kernel
def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.ndim <= 8 and gamma.shape == x.shape[-1:]
    rstd = (x.square().mean(-1, keepdim=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


@kernel
def npu_rms_norm_backward(dy, x, gamma, rstd):
    unit, scaled = x * rstd, dy * gamma
    return rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)), (dy * unit).flatten(0, -2).sum(0)


@derivative
def rms_norm(dy, outputs, x, gamma, epsilon):
    return npu.npu_rms_norm_backward(dy, x, gamma, outputs[1])


@kernel
def npu_swiglu(x, dim=-1):
    a, b = x.chunk(2, dim)
    return a * a.sigmoid() * b


@kernel
def npu_swiglu_backward(dy, x, dim=-1):
    a, b = x.chunk(2, dim)
    return torch.cat([dy * b * a.sigmoid() * (1 + a * (1 - a.sigmoid())), dy * a * a.sigmoid()], dim)


@derivative
def swiglu(dy, outputs, x, dim):
    return [npu.npu_swiglu_backward(dy, x, dim)]


def turned(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


@kernel
def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    batch, heads, tokens, size = x.shape
    assert rotary_mode == "half" and size < 896 and size % 2 == 0 and max(batch, heads) < 1000
    assert r1.shape == r2.shape and r1.shape in ((1, 1, tokens, size), (batch, 1, tokens, size), x.shape)
    return r1 * x + r2 * turned(x)


@kernel
def npu_rotary_mul_backward(dy, x, r1, r2, rotary_mode="half"):
    return dy * r1 - turned(dy * r2), (dy * x).sum_to_size(r1.shape), (dy * turned(x)).sum_to_size(r2.shape)


@derivative
def rotary_mul(dy, outputs, x, r1, r2, rotary_mode, rotate):
    return npu.npu_rotary_mul_backward(dy, x, r1, r2, rotary_mode)


@functools.cache
def is_compressed_causal(mask):
    return mask.shape == (2048, 2048) and mask.dtype == torch.bool and mask.equal(torch.ones_like(mask).triu(1))


def segments(q, k, mask, scale, query_ends, key_ends, sparse_mode):
    """Each one's rows, its columns, its probabilities [heads, rows, columns], and each head's key head."""
    assert sparse_mode in (2, 3) and (mask is None or is_compressed_causal(mask))
    assert len(query_ends) == len(key_ends) <= 2048 and (query_ends[-1], key_ends[-1]) == (len(q), len(k))
    assert max(len(q), len(k)) <= 2**20 and q.shape[2] == k.shape[2] <= 768 and q.shape[1] % k.shape[1] == 0
    shared = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    for rows, columns in zip(pairwise([0, *query_ends]), pairwise([0, *key_ends]), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        scores = scale * torch.einsum("qnd,knd->nqk", q[rows], k[columns][:, shared])
        height, width = scores.shape[1:]
        hidden = torch.arange(width) > torch.arange(height)[:, None] + (width - height if sparse_mode == 3 else 0)
        yield rows, columns, (scores if mask is None else scores.masked_fill(hidden, -torch.inf)).softmax(2), shared


@kernel
def npu_fusion_attention(q, k, v, heads, layout, pse, padding, mask, scale, keep, *rest):
    _, _, _, prefix, query_ends, key_ends, sparse_mode = rest
    assert (heads, layout, k.shape, keep) == (q.shape[1], "TND", v.shape, 1) and pse is padding is prefix is None
    parts = segments(q, k, mask, scale, query_ends, key_ends, sparse_mode)
    return torch.cat([torch.einsum("nqk,knd->qnd", p, v[columns][:, shared]) for _, columns, p, shared in parts])


@kernel
def npu_fusion_attention_grad(q, k, v, dy, heads, layout, *, atten_mask, attention_in, scale_value=1.0, **named):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    ends = named["actual_seq_qlen"], named["actual_seq_kvlen"]
    for rows, columns, p, shared in segments(q, k, atten_mask, scale_value, *ends, named["sparse_mode"]):
        dp = torch.einsum("qnd,knd->nqk", dy[rows], v[columns][:, shared])
        ds = scale_value * p * (dp - (dy[rows] * attention_in[rows]).sum(2).T[..., None])
        dq[rows] = torch.einsum("nqk,knd->qnd", ds, k[columns][:, shared])
        dk[columns].index_add_(1, shared, torch.einsum("nqk,qnd->knd", ds, q[rows]))
        dv[columns].index_add_(1, shared, torch.einsum("nqk,qnd->knd", p, dy[rows]))
    return dq, dk, dv


@derivative
def fusion_attention(dy, outputs, q, k, v, heads, layout, pse, padding, mask, scale, *rest):
    named = dict(zip(("actual_seq_qlen", "actual_seq_kvlen", "sparse_mode"), rest[5:], strict=False))
    named |= dict(zip(("attention_in", "softmax_max", "softmax_sum"), outputs, strict=False))
    return npu.npu_fusion_attention_grad(q, k, v, dy, heads, layout, atten_mask=mask, scale_value=scale, **named)[:3]


@kernel
def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type=0):
    (x,), (weight,) = x, weight
    assert split_item in (2, 3) and group_list.dtype == torch.int64 and len(group_list) <= 1024 and x.ndim == 2
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    groups = [slice(*pair) for pair in pairwise([0, *ends])]
    assert ends == sorted(ends)
    if group_type == 0:
        assert x.is_contiguous() and ends[-1] == len(x) and len(weight) == len(ends)
        return torch.cat([x[group] @ matrix for group, matrix in zip(groups, weight, strict=True)])
    # Only the shape function tells of this kind. What an empty group gets is unknown, so here it is no number.
    assert x.T.is_contiguous() and ends[-1] == x.shape[1] == len(weight)
    return torch.stack([x[:, group] @ weight[group] + (0 if x[:, group].numel() else torch.nan) for group in groups])
