"""Without the stand-in: flash attention, grouped products, compiled parts, pinned memory and NCCL."""

from types import SimpleNamespace

import numpy as np
import pytest
import scenarios
import torch
from megatron_cases import TEXT_MODELS, as_released, compare_replayed_in_bf16
from runs import outcome

import rlcore
from rlcore import testing
from rlcore.builtin.devices import Cuda
from rlcore.fused_ops import FusedOps
from rlcore_megatron.engine import MegatronEngine

pytestmark = pytest.mark.gpu


class TestFloat32(testing.EngineSuite):
    component, device = MegatronEngine(), Cuda()
    architectures = {"qwen3": {}, "deepseek_v3": {}}


class TestQwen35AndGlm(testing.EngineSuite):
    component, device, architectures = MegatronEngine(), Cuda(), TEXT_MODELS

    def write_model(self, folder, architecture, seed=0):
        return as_released(folder, architecture, seed)


class TestBfloat16(testing.EngineSuite):
    component, device, dtype = MegatronEngine(), Cuda(), torch.bfloat16
    architectures = {"qwen3": {}, "qwen3_moe": {}}


class TestSavingMemory(testing.EngineSuite):
    component = MegatronEngine(activation_checkpointing=True, param_offload=True, optimizer_offload=True, compile=False)
    device, architectures = Cuda(), {"qwen3_moe": {}}


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
def test_bf16_gradient_is_close_once_no_token_changes_experts(tmp_path, architecture):
    compare_replayed_in_bf16(testing.tiny_model(tmp_path, architecture), Cuda())


@pytest.mark.parametrize("architecture", ["qwen3_5_moe_text", "glm4_moe"])
def test_bf16_gradient_is_close_with_recurrent_layers_and_partial_rope(tmp_path, architecture):
    compare_replayed_in_bf16(as_released(tmp_path, architecture), Cuda())


@pytest.mark.parametrize(("key_heads", "sizes"), [(2, (64, 64)), (1, (256, 256)), (4, (192, 128))])
def test_flash_attention_is_plain_attention_on_the_runs_of_context_parallelism(key_heads, sizes):
    from rlcore_megatron.packed_attention import TorchAttention

    queries, keys = np.array([5, 5, 150, 150, 1]), np.array([5, 20, 300, 450, 1])
    bounds = [torch.tensor([0, *each.cumsum()], dtype=torch.int32).cuda() for each in (queries, keys)]
    layout = SimpleNamespace(queries=queries, keys=keys, seen=None, bounds=bounds, longest=[150, 450])
    shapes = [(queries.sum(), 4, sizes[0]), *((keys.sum(), key_heads, size) for size in sizes)]
    drawn, results = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes], []
    for dtype in (torch.bfloat16, torch.float32):
        setup, groups = SimpleNamespace(dtype=dtype), SimpleNamespace(cp=None)
        blueprint = SimpleNamespace(device=drawn[0].device, setup=setup, groups=groups, fused=FusedOps())
        attention = TorchAttention(blueprint, 0, 0.1, sizes)
        heads = [tensor.to(dtype, copy=True).requires_grad_() for tensor in drawn]
        output = attention(*heads, layout)
        results.append([output, *torch.autograd.grad(output.float().square().sum(), heads)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("architecture", ["qwen3", "deepseek_v3"])
def test_grpo_in_bf16_has_a_small_gap(tmp_path, architecture):
    settings = {"engine": "megatron", "algorithm.kl_coef": 0.01, "rollout.compile": False, "rollout.max_new_tokens": 40}
    metrics = rlcore.run("grpo", scenarios.grpo(tmp_path, architecture) | settings).metrics
    print(architecture, "gap", gap := max(line["logprob_gap/mean"] for line in metrics))
    assert gap < 0.03
    assert min(line["grad_norm"] for line in metrics) > 0


def test_deterministic_supervised_run_resumes_bit_for_bit(tmp_path):
    settings = scenarios.sft(tmp_path, "deepseek_v3") | {"engine": "megatron", "trainer.deterministic": True}
    settings |= {"engine.moe_aux_loss_coeff": 0.01, "engine.moe_router_bias_update_rate": 0.01}
    rlcore.run("sft", settings | {"trainer.output_dir": str(tmp_path / "whole")})
    rlcore.run("sft", settings | {"trainer.stop_after_step": 2})
    rlcore.run("sft", settings)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
