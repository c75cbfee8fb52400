"""Joined projections, in graphs as dynamo traces them. The GPU tests add inductor."""

import pytest
import torch
from runs import weights

import rlcore
from rlcore import Sampling, testing
from rlcore.builtin.devices import Cpu
from rlcore.testing.base import ModelSuite
from rlcore.testing.rollouts import requests_for
from rlcore.testing.runtime import tiny_run
from rlcore_fsdp.native import rollout
from rlcore_fsdp.native.rollout import NativeRollout


class Compiling(Cpu):
    supports = {"compile"}


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Each traced graph's joined products, by their number of weights."""
    found = []

    def run_as_traced(module, inputs, options):
        found.append([len(node.args[1]) for node in module.graph.nodes if "joined_linear" in str(node.target)])
        return module.forward

    monkeypatch.setattr(torch._inductor, "compile", run_as_traced)
    monkeypatch.setattr(rollout, "compile_over_rows", lambda function: function)
    yield found
    torch._dynamo.reset()


class TestJoined(ModelSuite):
    component, device = NativeRollout(), Compiling()
    architectures = {"qwen2": {}}  # its q, k and v have biases
    started, assert_sampled_from = testing.RolloutSuite.started, testing.RolloutSuite.assert_sampled_from

    def test_logprobs_also_once_the_weights_lie_apart(self, model, products):
        requests = requests_for(Sampling(8))
        with self.started(model) as driver:
            self.assert_sampled_from(model, requests, driver.generate(requests))
            for parameter in driver.rollout._transformer.model.parameters():
                parameter.data = parameter.data.clone()
            self.assert_sampled_from(model, requests, driver.generate(requests))
        assert products == [[3, 2]]


@pytest.mark.parametrize(("lora_rank", "counts"), [(0, [3, 2]), (4, [3, 2]), (8, [6, 2, 4, 2])])
def test_shared_weights_train_save_and_resume_as_they_would_apart(tmp_path, products, lora_rank, counts):
    common = {"model.lora_rank": lora_rank, "engine.compile": False, "optim.lr": 1e-2, "optim.eps": 1e-3}
    apart = rlcore.run("grpo", tiny_run(tmp_path / "apart") | common)
    settings = tiny_run(tmp_path / "joined") | common | {"device": Compiling()}
    rlcore.run("grpo", settings | {"trainer.stop_after_step": 1})
    joined = rlcore.run("grpo", settings)
    torch.testing.assert_close(weights(joined.model_path), weights(apart.model_path), atol=1e-5, rtol=0)
    assert products and all(each == counts for each in products)
