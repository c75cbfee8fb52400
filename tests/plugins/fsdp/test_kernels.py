"""The Triton kernels, run by Triton's interpreter."""

from rlcore import Sampling, testing
from rlcore.builtin.devices import Cpu
from rlcore.testing.base import ModelSuite
from rlcore.testing.rollouts import requests_for
from rlcore_fsdp.native import triton_decoder
from rlcore_fsdp.native.rollout import NativeRollout


class Interpreted(Cpu):
    supports = {"triton"}


class TestKernels(ModelSuite):
    component = NativeRollout()
    device = Interpreted()
    architectures = {
        "gemma3_text": {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 48},
        "deepseek_v3": {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1},
    }
    started, assert_sampled_from = testing.RolloutSuite.started, testing.RolloutSuite.assert_sampled_from

    def test_logprobs(self, each_model, architecture, monkeypatch):
        if architecture == "gemma3_text":  # half a page at a time, as some heads are read on a GPU
            monkeypatch.setattr(triton_decoder, "_launch_options", lambda *_: [{"STEP": 64}, {"STEP": 32}])
        requests = requests_for(Sampling(68 if architecture == "gemma3_text" else 4), [300, 1], samples=2)
        with self.started(each_model) as driver:
            self.assert_sampled_from(each_model, requests, driver.generate(requests))
