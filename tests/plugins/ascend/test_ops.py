"""The NPU's fused ops against torch_npu's schemas and shape functions, and against plain torch."""

import mmap

import pytest
import torch
from npu_on_cpu import WHEEL, npu

from rlcore import fused_ops as plain
from rlcore_ascend import ops
from rlcore_ascend.device import Npu


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


@pytest.mark.filterwarnings("ignore:.*npu_fusion_attention")
@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("rms_norm", (meta(1, 9, 4096), meta(4096), 1e-6), (1, 9, 4096)),
        ("swiglu", (meta(1, 9, 12288), meta(1, 9, 12288)), (1, 9, 12288)),
        ("rotary", (meta(1, 32, 9, 128), meta(1, 1, 9, 128), meta(1, 1, 9, 128)), (1, 32, 9, 128)),
        ("packed_attention", (meta(9, 8, 192), meta(13, 2, 192), meta(13, 2, 128), 0.1, [6, 3], [6, 7]), (9, 8, 128)),
        ("grouped_mm", (meta(9, 2048), meta(128, 2048, 1536), torch.arange(128, device="meta")), (9, 1536)),
    ],
)
def test_forward_and_backward_pass_the_real_shape_functions(name, arguments, shape):
    output = getattr(ops, name)(*arguments)
    assert (output.shape, output.dtype) == (shape, torch.bfloat16)
    inputs = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    assert [each.shape for each in torch.autograd.grad(output.sum(), inputs)] == [each.shape for each in inputs]


def test_the_schemas_and_shape_functions_refuse_wrong_calls():
    with pytest.raises(RuntimeError, match="eps"):
        npu.npu_rms_norm(meta(2, 8), meta(8), eps=1e-6)
    with pytest.raises(RuntimeError, match="group_type only supports"):
        npu.npu_grouped_matmul([meta(6, 8)], [meta(2, 8, 4)], group_list=meta(2), split_item=3, group_type=1)


def test_torch_npu_has_the_derivatives_that_the_ops_rely_on():
    with (WHEEL / "lib/libtorch_npu.so").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        names = ("RmsNorm", "Swiglu", "RotaryMul", "FusionAttention", "GroupedMatmul")
        assert [code.find(f"Npu{name}Backward0".encode()) >= 0 for name in names] == [True] * 4 + [False]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_outputs_and_gradients_are_those_of_plain_torch(dtype, limit):
    errors = plain.errors_of(Npu().fused_ops(), torch.device("cpu"), dtype)
    assert len(errors) == 5 and all(error < limit for error in errors.values()), errors


@pytest.mark.parametrize(("segments", "most_keys"), [(2100, 10**6), (9, 7)])
def test_attention_beyond_the_limits_of_one_call(monkeypatch, segments, most_keys):
    monkeypatch.setattr(ops, "_MAX_KEYS", most_keys)
    counts = [1 + index % 2 for index in range(segments)], [2 + index % 3 for index in range(segments)]
    heads = [torch.randn(sum(each), 1, size) for each, size in zip((*counts, counts[1]), (4, 4, 8), strict=True)]
    torch.testing.assert_close(ops.packed_attention(*heads, 0.3, *counts), plain.packed_attention(*heads, 0.3, *counts))
    assert all(sum(counts[1][call]) <= most_keys for call in ops._calls(counts[1]))
