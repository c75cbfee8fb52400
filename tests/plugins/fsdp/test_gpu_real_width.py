"""Released models' widths in bf16, at which the kernels and the compiler's choices differ from a tiny model's."""

from dataclasses import replace

import pytest
import torch

from rlcore import Sampling, testing
from rlcore.batches import collate
from rlcore.builtin.devices import Cuda
from rlcore.testing.base import ModelSuite, ragged_groups
from rlcore.testing.engines import _rows
from rlcore.testing.rollouts import requests_for
from rlcore_fsdp.engine import FsdpEngine
from rlcore_fsdp.native.rollout import NativeRollout

pytestmark = pytest.mark.gpu

_WIDTHS = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_DENSE = _WIDTHS | {"vocab_size": 384, "intermediate_size": 3072, "initializer_range": 0.02}
_EXPERTS = _DENSE | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
_WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_WIDE_HEADS = _DENSE | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
ARCHITECTURES = {
    "qwen3": _DENSE,
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _WIDE_HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 32},
    # Every token goes to all four experts, so that rounding cannot choose others.
    "gpt_oss": _DENSE
    | _WINDOWS
    | {"num_attention_heads": 64, "head_dim": 64, "intermediate_size": 512, "num_local_experts": 4},
    "gemma4_text": _WIDE_HEADS
    | _WINDOWS
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    | {"num_kv_shared_layers": 1, "global_head_dim": 512, "vocab_size_per_layer_input": 384},
    "nemotron_h": _DENSE
    | {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "full_attention", "moe"], "chunk_size": 16}
    | {"mamba_num_heads": 16, "n_groups": 2, "n_routed_experts": 2, "moe_intermediate_size": 512},
}
# Plain torch in bf16 is off by 0.03, and by 0.27 in an expert that rounding gives other tokens.
_TOLERANCES = {"qwen3_moe": 0.4}


class RealWidth(ModelSuite):
    device, dtype = Cuda(), torch.bfloat16
    architectures = ARCHITECTURES


class TestEngine(RealWidth):
    component, suite = FsdpEngine(), testing.EngineSuite
    started, _compare, _objective, _oracle_loss = suite.started, suite._compare, suite._objective, suite._oracle_loss

    def test_gradient_and_no_compiling_for_other_lengths(self, each_model, architecture):
        self._tolerance = _TOLERANCES.get(architecture, 0.05)
        groups = ragged_groups((600, 2, 130), (1, 40, 150))
        self._compare(each_model, groups, [[0, 1, 2, 6, 7, 8], [3], [4, 5]])  # row 3 leaves most experts idle
        with self.started(each_model) as engine, torch.compiler.set_stance("fail_on_recompile"):
            assert engine._scorer.compiles_all_layers
            assert engine.transformer.layers.are_all_on_triton == (architecture in ("qwen3", "qwen3_moe"))
            for prompts, responses in [
                ((5,), (3,)),
                ((128,), (512,) * 8),
                ((2048,) * 4, (128,) * 16),
                ((9,), (16000,)),
            ]:
                engine.forward_backward([collate(_rows(ragged_groups(prompts, responses)))], self._objective())
                assert engine.step(0.0) > 0


class TestRollout(RealWidth):
    component, suite = NativeRollout(), testing.RolloutSuite
    started, assert_sampled_from = suite.started, suite.assert_sampled_from

    def test_logprobs_and_no_compiling_for_other_lengths(self, each_model):
        requests = requests_for(Sampling(1), (300, 1, 64, 65), samples=17)
        requests = [replace(each, sampling=Sampling(70 - index)) for index, each in enumerate(requests)]
        with self.started(each_model) as driver:
            self.assert_sampled_from(each_model, requests, driver.generate(requests))
            with torch.compiler.set_stance("fail_on_recompile"):
                for prompts, samples in [((3,), 2), ((1000,) * 12, 32)]:
                    assert all(each.token_ids for each in driver.generate(requests_for(Sampling(8), prompts, samples)))
