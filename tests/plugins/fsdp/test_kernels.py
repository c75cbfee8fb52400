"""The Triton kernels, run by Triton's interpreter."""

from dataclasses import replace

import numpy as np
import torch

from rlcore import Sampling, testing
from rlcore.builtin.devices import Cpu
from rlcore.testing.base import ModelSuite
from rlcore.testing.rollouts import requests_for
from rlcore_fsdp.native import triton_decoder
from rlcore_fsdp.native.rollout import NativeRollout
from rlcore_fsdp.native.sequence import Sequence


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

    def test_few_long_samples_are_read_in_parts(self, tmp_path):
        model = testing.tiny_model(tmp_path, "llama", num_hidden_layers=1)
        (request,) = requests_for(Sampling(302), [130], samples=1)
        sequence = Sequence(request, None, 0)
        sequence.output.token_ids += [2 + index % 250 for index in range(300)]  # as if it had been preempted
        with self.started(model) as driver, torch.no_grad():
            scheduler = driver.rollout._scheduler
            scheduler.add([sequence])
            while scheduler.busy:
                scheduler.step()
            (table,) = scheduler.decode._tables.values()
            assert table[3] == 4  # Two parts of the prompt, and two of the sample's three.
            context = np.append(request.token_ids, sequence.output.token_ids[:300]).astype(np.int32)
        del sequence.output.token_ids[:300]
        self.assert_sampled_from(model, [replace(request, token_ids=context)], [sequence.output])

    def test_later_turn_starts_from_a_state_with_deferred_updates(self, tmp_path, monkeypatch):
        monkeypatch.setattr("rlcore_fsdp.native.rollout.kernels_are_right", lambda *_: False)  # Their trial is slow.
        heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        heads |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        model = testing.tiny_model(tmp_path, "qwen3_5_text", **heads, **layers)
        (first,) = requests_for(Sampling(6), [5], samples=1)
        with self.started(model) as driver:
            outputs = driver.generate([first])
            context = np.array([*first.token_ids, *outputs[0].token_ids, 7, 8], np.int32)
            second = replace(first, token_ids=context, sampling=Sampling(2))
            outputs += driver.generate([second])
            assert driver.rollout._scheduler.cached_tokens == 10
        self.assert_sampled_from(model, [first, second], outputs)
