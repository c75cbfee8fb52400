"""The layers, log-probabilities and sampling that are written in Triton. Without a GPU, Triton interprets them."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from rlcore import Sampling, testing
from rlcore.builtin.devices import Cpu, Cuda
from rlcore.logprobs import Head, Targets, token_outputs
from rlcore.model.tiny import LORA_SETTINGS
from rlcore.testing.base import ModelSuite, ragged_groups
from rlcore.testing.rollouts import requests_for
from rlcore_fsdp import triton_logprobs
from rlcore_fsdp.engine import FsdpEngine
from rlcore_fsdp.native import sampling, triton_sampling
from rlcore_fsdp.native.rollout import NativeRollout
from rlcore_fsdp.tree_attention import BlockedAttention
from rlcore_fsdp.triton_layers import experts, layer, pointwise, trial


class Interpreted(Cpu):
    supports = {"compile", "triton"}


class PlainAttention(BlockedAttention):
    compiles = True


HAS_GPU = torch.cuda.is_available()
DEVICE = Cuda() if HAS_GPU else Interpreted()
pytestmark = [pytest.mark.gpu] if HAS_GPU else []

# No size is a power of two, so every kernel has to mask.
_SHAPE = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24}
_SHAPE |= {"intermediate_size": 80, "num_hidden_layers": 1}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
ARCHITECTURES = {
    "qwen3": _SHAPE | {"num_hidden_layers": 2},
    "llama": _SHAPE | {"attention_bias": True, "mlp_bias": True},
    "qwen3_moe": _SHAPE | _EXPERTS | {"output_router_logits": True},  # as a fine-tuned model may have saved it
}


@pytest.fixture(autouse=True)
def short_trial(monkeypatch):
    """The interpreter takes long for each token. With this limit, few tokens still reach every kernel."""
    if not HAS_GPU:
        monkeypatch.setattr(trial, "_TOKENS", 5)
        monkeypatch.setattr(trial, "_ROWS_PER_EXPERT", 1)
        monkeypatch.setattr(trial, "_FEW_TOKENS", 2)
        monkeypatch.setattr("rlcore_fsdp.triton_layers.linear._FEW_ROWS", 4)
        monkeypatch.setattr(pointwise, "_PROGRAMS", 3)
        monkeypatch.setattr("rlcore_fsdp.engine.attention_kind", lambda *_: PlainAttention)  # It has its own tests.


class OnTriton(ModelSuite):
    device = DEVICE
    architectures = ARCHITECTURES


class TestEngine(OnTriton):
    component = FsdpEngine()
    suite = testing.EngineSuite
    _compare, _objective, _oracle_loss = suite._compare, suite._objective, suite._oracle_loss
    _compare_with_peft = suite._compare_with_peft
    _tolerance = 1e-4

    @contextmanager
    def started(self, *args, **kwargs):
        with testing.EngineSuite.started(self, *args, **kwargs) as engine:
            assert engine.transformer.layers.are_all_on_triton
            yield engine

    def test_gradient_is_that_of_transformers(self, each_model):
        self._compare(each_model, ragged_groups((4, 2), (1, 3), temperature=0.7), [[0, 1], [], [2, 3]])

    def test_adapters_have_pefts_gradients(self, model, monkeypatch):
        monkeypatch.setattr("rlcore.testing.engines.ragged_groups", lambda: ragged_groups((3,), (1, 2, *[1] * 10)))
        self._compare_with_peft(model, lora_targets=LORA_SETTINGS["lora_targets"])


class TestEngineWithMasterWeights(TestEngine):
    """The kernels add to the fp32 gradients themselves. The interpreter has no bf16."""

    component = FsdpEngine(activation_checkpointing=True)
    dtype = torch.bfloat16 if HAS_GPU else torch.float16
    # Every token goes to all experts, so that rounding cannot choose others.
    architectures = {"qwen3": _SHAPE, "qwen3_moe": ARCHITECTURES["qwen3_moe"] | {"num_experts": 3}}
    _tolerance = 0.08 if HAS_GPU else 0.01


class TestRollout(OnTriton):
    component = NativeRollout(max_sequences=8)
    started, assert_sampled_from = testing.RolloutSuite.started, testing.RolloutSuite.assert_sampled_from

    def test_logprobs_are_those_of_transformers(self, each_model, monkeypatch):
        monkeypatch.setattr("rlcore_fsdp.triton_layers.linear._FEW_ROWS", 8)
        requests = requests_for(Sampling(3, temperature=0.7), [12, 1], samples=2)
        with self.started(each_model) as driver:
            assert driver.rollout._transformer.layers.are_all_on_triton
            self.assert_sampled_from(each_model, requests, driver.generate(requests))


class TestTrial(OnTriton):
    component = FsdpEngine()
    architectures = {"llama": _SHAPE}
    started = testing.EngineSuite.started

    @pytest.mark.parametrize("fault", ["outputs", "gradients"])
    def test_layer_that_differs_keeps_transformers_code(self, model, monkeypatch, caplog, fault):
        def split_heads(*args):
            queries, keys, values = pointwise.split_heads(*args)
            return queries, keys, 1.01 * values if fault == "outputs" else 1.01 * values - 0.01 * values.detach()

        monkeypatch.setattr(layer, "split_heads", split_heads)
        with self.started(model) as engine:
            assert not engine.transformer.layers.on_triton
        assert f"its Triton form gives other {fault}" in caplog.text

    @pytest.mark.parametrize("fault", ["in one token's expert", "in decoding"])
    def test_mixture_is_excused_no_token(self, tmp_path, monkeypatch, caplog, fault):
        mix = experts.mix

        def faulty(inputs, block, residual):
            out = mix(inputs, block, residual)
            is_decoding = len(inputs) == trial._FEW_TOKENS
            if is_decoding == (fault == "in decoding"):
                out = torch.cat([out[:-1], residual[-1:] + 0.9 * (out - residual)[-1:]])
            return out

        monkeypatch.setattr(experts, "mix", faulty)
        with self.started(testing.tiny_model(tmp_path, "qwen3_moe", **_SHAPE, **_EXPERTS)) as engine:
            assert not engine.transformer.layers.on_triton
        assert "its Triton form gives other outputs" in caplog.text

    @pytest.mark.parametrize(
        "settings",
        [{"lora_rank": 4}, {"lora_rank": 8, "lora_targets": ["q_proj"]}, {"lora_rank": 8, "quantization": "fp8"}],
    )
    def test_other_forms_of_weights_are_not_tried(self, model, caplog, settings):
        with self.started(model, settings=settings) as engine:
            assert not engine.transformer.layers.on_triton
        assert "Triton form" not in caplog.text


@pytest.mark.parametrize("normalises", [False, True])
def test_routing_and_its_gradient_are_those_of_torch(normalises):
    torch.manual_seed(0)
    logits = torch.randn(4, 6, device=DEVICE.activate(), requires_grad=True)
    weights, chosen = experts._Choose.apply(logits, 3, normalises)
    expected, indices = logits.softmax(1).topk(3)
    expected = expected / expected.sum(1, keepdim=True) if normalises else expected
    d_out = torch.randn_like(weights)
    assert chosen.tolist() == indices.tolist()
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, d_out) for each in (weights, expected)))


@pytest.mark.parametrize("keeps_logits", [False, True])
@pytest.mark.parametrize("entropy_weight", [0.0, 0.3])
def test_logprobs_and_their_gradients_are_those_of_float64(monkeypatch, keeps_logits, entropy_weight):
    monkeypatch.setattr(triton_logprobs, "_STEP", 128)
    monkeypatch.setattr(triton_logprobs, "chunk_rows", lambda weight: 4)
    device = DEVICE.activate()
    torch.manual_seed(0)
    hidden = torch.randn(7, 16, device=device) * torch.tensor([0.1, 1, 1, 1, 3, 3, 30], device=device)[:, None]
    weight = torch.randn(300, 16, device=device)
    ids = torch.randint(300, (7,), device=device)
    ids[4] = (weight @ hidden[4]).argmax()  # This target is all but certain, and the last one all but impossible.
    ids[6] = (weight @ hidden[6]).argmin()
    targets = Targets(ids, torch.linspace(0.5, 1.5, 7, device=device))
    advantages = torch.randn(7, device=device)

    def results(dtype, score):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (hidden, weight)]
        logprobs, entropy = score(*leaves)
        loss = (advantages * logprobs).sum() + (entropy_weight and entropy_weight * entropy.sum())
        return [each.double() for each in (logprobs, entropy, *torch.autograd.grad(loss, leaves))]

    def exact(hidden, weight):
        logprobs = (0.9 * hidden @ weight.T / targets.temperature[:, None]).log_softmax(1)
        return logprobs.gather(1, ids[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)

    def on_triton(hidden, weight):
        return triton_logprobs.token_outputs(hidden, Head(weight, scale=0.9), targets, keeps_logits).values()

    expected = results(torch.float64, exact)
    assert expected[0][6] < -100
    torch.testing.assert_close(results(torch.float32, on_triton), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_kept_logits_beyond_32_bit_indices_give_the_gradient_of_plain_torch():
    device = DEVICE.activate()
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 64, device=device).bfloat16() / 2 for count in (24576, 151936))
    targets = Targets(torch.randint(len(weight), (len(hidden),), device=device), torch.ones(len(hidden), device=device))
    advantages = torch.randn(len(hidden), device=device)

    def results(score, flag):
        leaves = [each.clone().requires_grad_() for each in (hidden, weight)]
        logprobs = score(leaves[0], Head(leaves[1]), targets, flag)["logprobs"]
        return logprobs[:, None], *torch.autograd.grad(logprobs, leaves, advantages)

    for found, expected in zip(
        results(triton_logprobs.token_outputs, True), results(token_outputs, False), strict=True
    ):
        errors, sizes = (each.float().norm(dim=1) for each in (found - expected, expected))
        assert (errors <= 0.02 * (sizes + sizes.mean())).all()


def test_triton_draws_the_tokens_that_torch_draws():
    torch.manual_seed(0)
    logits = 3 * torch.randn(24, 4500, device=DEVICE.activate())
    samplings = [Sampling(1, 0.7), Sampling(1, 0.0), Sampling(1, 1.3, top_k=3)] * 8
    seeds = np.arange(24).tolist()
    expected, found = (
        sampling.sample(logits.clone(), samplings, seeds, seeds, chooser)
        for chooser in (sampling.choose, triton_sampling.choose)
    )
    assert found.ids.tolist() == expected.ids.tolist()
    torch.testing.assert_close(found.logprobs, expected.logprobs)


def test_logits_that_are_not_finite_give_a_valid_token_and_a_nan():
    logits = torch.randn(2, 300, device=DEVICE.activate())
    logits[0] = torch.nan
    logits[1, 200] = torch.nan
    samples = sampling.sample(logits, [Sampling(1)] * 2, [0, 1], [0, 0], triton_sampling.choose)
    assert all(0 <= token < 300 for token in samples.ids) and samples.logprobs.isnan().all()
