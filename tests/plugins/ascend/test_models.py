"""Models on the NPU's fused ops compute what transformers computes without them."""

from contextlib import closing
from dataclasses import dataclass, replace

import pytest
import torch
from npu_on_cpu import CALLS, NpuOnCpu
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rlcore import RunError, testing
from rlcore.builtin.devices import Cpu
from rlcore.config import ModelConfig
from rlcore.contracts import EngineSetup
from rlcore.testing.base import ragged_groups
from rlcore.testing.oracle import assert_tensors_agree
from rlcore_fsdp.engine import FsdpEngine
from rlcore_fsdp.fused import fuse

ALL = {"rms_norm", "swiglu", "rotary_mul", "fusion_attention", "grouped_matmul"}
DENSE = ALL - {"grouped_matmul"}


def assert_called(names):
    """Forward and backward, and no other."""
    backward = {"fusion_attention": "fusion_attention_grad", "grouped_matmul": "grouped_matmul"}
    expected = {f"npu_{op}" for name in names for op in (name, backward.get(name, f"{name}_backward"))}
    assert {name for name in CALLS if name.startswith("npu_")} == expected


def compare_with_transformers(engine, folder, dtype=torch.float32):
    """Log-probabilities and gradients of sequences with shared prefixes, against a padded forward pass."""

    class Suite(testing.EngineSuite):
        component, device = engine, NpuOnCpu()

        def _objective(self):
            CALLS.clear()  # what came before was the check of the ops, and the engine's probe
            return super()._objective()

    Suite.dtype = dtype
    Suite()._compare(folder, ragged_groups(temperature=0.6), [[], list(range(12))])


@pytest.mark.parametrize(
    ("architecture", "settings", "ops"),
    [
        ("llama", {}, DENSE),
        ("qwen3", {}, DENSE),
        ("qwen3_moe", {"num_experts": 64}, ALL),  # some get no token
        ("gemma3_text", {}, DENSE - {"swiglu"}),  # its gate is a GELU
        ("deepseek_v3", {}, ALL - {"rotary_mul"}),  # its pairs are interleaved
        ("deepseek_v3", {"rope_interleave": False}, ALL),
    ],
)
def test_engine_matches_transformers(tmp_path, architecture, settings, ops):
    compare_with_transformers(FsdpEngine(), testing.tiny_model(tmp_path, architecture, **settings))
    assert_called(ops)


def test_recomputation_in_bf16(tmp_path):
    engine = FsdpEngine(activation_checkpointing=True)
    compare_with_transformers(engine, testing.tiny_model(tmp_path, "qwen3"), torch.bfloat16)
    assert_called(DENSE)


@pytest.mark.backend
@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
def test_megatron_matches_transformers(tmp_path, architecture):
    from rlcore_megatron.engine import MegatronEngine

    compare_with_transformers(MegatronEngine(), testing.tiny_model(tmp_path, architecture))
    assert_called({"fusion_attention", "grouped_matmul"})


def results(model):
    model.zero_grad()
    logits = model(torch.arange(40).view(2, 20), use_cache=False).logits
    logits.sin().sum().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("architecture", "settings", "ops"),
    [
        ("cohere", {}, {"swiglu"}),  # interleaved pairs, under the usual function's name
        ("phi3", {"partial_rotary_factor": 0.5}, {"rms_norm"}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, {"rms_norm", "grouped_matmul"}),  # a clamped gate
    ],
)
def test_modules_that_compute_something_else_are_left_alone(tmp_path, architecture, settings, ops):
    folder = testing.tiny_model(tmp_path, architecture, intermediate_size=32, num_key_value_heads=2, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    expected = results(model)
    fuse(model, NpuOnCpu())
    CALLS.clear()
    assert_tensors_agree(results(model), expected, 1e-5)
    assert_called(ops)


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))


class DetachedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


def test_only_like_modules_of_that_one_model_change(tmp_path):
    model, other = (AutoModelForCausalLM.from_pretrained(testing.tiny_model(tmp_path)) for _ in range(2))
    first, second = model.model.layers
    first.mlp, first.input_layernorm = Clamped(model.config), DetachedRMSNorm(64)
    fuse(model, NpuOnCpu())
    fuse(other, Cpu())
    modules = (first.mlp, first.input_layernorm, second.mlp, second.input_layernorm)
    assert ["forward" in vars(module) for module in modules] == [False, False, True, True]
    CALLS.clear()
    results(other)
    assert not CALLS and not any("forward" in vars(module) for module in other.modules())


@dataclass
class WrongGradient(NpuOnCpu):
    def fused_ops(self):
        ops = super().fused_ops()
        return replace(ops, swiglu=ops.swiglu and (lambda gate, up: ops.swiglu(gate, 2 * up - up.detach())))


def test_engine_refuses_a_wrong_op_until_it_is_turned_off(tmp_path):
    model = ModelConfig(str(testing.tiny_model(tmp_path)))
    with closing(FsdpEngine()) as engine, pytest.raises(RunError, match="fused swiglu differs from plain torch"):
        engine.start(EngineSetup(model, WrongGradient(), torch.float32, None))
    with closing(FsdpEngine()) as engine:
        assert engine.start(
            EngineSetup(model, WrongGradient(plain_ops=["swiglu"]), torch.float32, None)
        ).shares_prefixes
