"""Compiled layers, flex_attention, the Triton kernels and CUDA graphs."""

import pytest
import torch

import rlcore
from rlcore import testing
from rlcore.builtin.devices import Cuda
from rlcore.testing.runtime import tiny_run
from rlcore_fsdp.engine import FsdpEngine
from rlcore_fsdp.native.rollout import NativeRollout

pytestmark = pytest.mark.gpu


class TestDevice(testing.DeviceSuite):
    component = Cuda()


class TestEngine(testing.EngineSuite):
    component, device = FsdpEngine(), Cuda()


class TestEngineBfloat16(testing.EngineSuite):
    component, device, dtype = FsdpEngine(activation_checkpointing=True), Cuda(), torch.bfloat16
    architectures = {"qwen3": {}, "qwen3_moe": {}}


class TestRollout(testing.RolloutSuite):
    component, device = NativeRollout(), Cuda()


class TestRolloutUnderMemoryPressure(testing.RolloutSuite):
    component, device, dtype = NativeRollout(max_cache_tokens=1024), Cuda(), torch.bfloat16
    architectures = {"qwen3": {}}


@pytest.mark.parametrize("architecture", testing.ARCHITECTURES)
def test_bf16_run_has_a_small_gap_and_repeats(tmp_path, architecture):
    model = testing.tiny_model(tmp_path / "model", architecture)
    settings = {"model.path": model, "rollout.max_new_tokens": 80, "trainer.total_steps": 3}
    first, second = (rlcore.run("grpo", tiny_run(tmp_path / name) | settings).metrics for name in "ab")
    print(architecture, "gap", max(line["logprob_gap/mean"] for line in first))
    assert max(line["logprob_gap/mean"] for line in first) < 0.02
    assert [line["grad_norm"] for line in first] == [line["grad_norm"] for line in second]
