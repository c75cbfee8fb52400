import asyncio

import numpy as np
import pytest
import torch

import rlcore
from rlcore import Sampling, testing
from rlcore.testing.rollouts import requests_for
from rlcore_fsdp.native import prefill
from rlcore_fsdp.native.rollout import NativeRollout
from rlcore_fsdp.native.runner import TorchRunner
from rlcore_fsdp.native.sampling import sample


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each forward pass."""
    sizes = []
    plan = TorchRunner._plan

    def counting(self, blocks):
        sizes.append(sum(block.new * len(block.spans) for block in blocks))
        return plan(self, blocks)

    monkeypatch.setattr(TorchRunner, "_plan", counting)
    return sizes


class TestNative(testing.RolloutSuite):
    component = NativeRollout()

    def test_prompt_is_computed_once_and_finished_samples_leave_at_once(self, model, passes):
        in_last_mlp = []
        with self.started(model) as driver:
            mlp = driver.rollout._transformer.layers.last_mlp
            mlp.register_forward_pre_hook(lambda _, inputs: in_last_mlp.append(inputs[0].shape[1]))
            driver.generate(requests_for(Sampling(8), [100, 31], samples=3))  # budgets of 8, 4 and 2
        assert passes == [99 + 30, 6, 6, 4, 4, 2, 2, 2, 2]
        assert in_last_mlp == passes[1:]  # A prompt's pass ends once its keys and values are cached.

    def test_long_prompts_are_computed_in_chunks(self, each_model, passes, monkeypatch):
        monkeypatch.setattr(prefill, "_PREFILL_TOKENS", 40)
        requests = requests_for(Sampling(3))
        with self.started(each_model) as driver:
            self.assert_sampled_from(each_model, requests, driver.generate(requests))
        assert max(passes) == 40

    def test_cancelled_request_stops_generating(self, model, passes):
        async def cancel(rollout):
            long = asyncio.ensure_future(rollout.generate(requests_for(Sampling(1000), [5], 1)[0]))
            await rollout.generate(requests_for(Sampling(2), [5], 1)[0])
            long.cancel()
            await asyncio.wait([long])
            await rollout.sleep()  # waits for the model's thread

        with self.started(model) as driver:
            driver.wait(cancel(driver.rollout))
        assert len(passes) < 900


class TestUnderMemoryPressure(testing.RolloutSuite):
    component = NativeRollout(max_cache_tokens=1024, max_sequences=7)
    architectures = {"gemma3_text": {"sliding_window": 700}}
    test_later_turns_start_from_the_cache = None  # They are evicted.

    def test_preempted_samples_go_on_as_if_undisturbed(self, model, passes):
        requests = requests_for(Sampling(600), [100, 30], samples=3)
        with self.started(model) as driver:
            crowded = driver.generate(requests)
            assert max(passes[1:]) > 100  # a sample's own tokens were computed again
            alone = [driver.generate([request])[0] for request in requests[:2]]
        assert [output.token_ids for output in crowded[:2]] == [output.token_ids for output in alone]
        self.assert_sampled_from(model, requests, crowded)

    def test_sequence_that_can_never_fit_is_an_error(self, model):
        with self.started(model) as driver, pytest.raises(rlcore.RunError, match="memory_fraction"):
            driver.generate(requests_for(Sampling(64), [1400], 1))


@pytest.mark.parametrize("sampling", [Sampling(1, 0.7), Sampling(1, 1.0, top_k=3), Sampling(1, 1.0, top_p=0.8)])
@pytest.mark.parametrize("vary", ["seed", "index"])
def test_samples_follow_the_distribution(sampling, vary):
    rows, logits = 40000, torch.full((300,), -30.0)
    places = [0, 127, 128, 200, 299]
    logits[places] = torch.tensor([0.3, 0.25, 0.2, 0.15, 0.1]).log()
    expected = (logits[places] / sampling.temperature).softmax(0)
    expected[sampling.top_k or (4 if sampling.top_p < 1 else 5) :] = 0
    expected /= expected.sum()
    seeds, indices = (list(range(rows)), [0] * rows)[:: 1 if vary == "seed" else -1]
    samples = sample(logits.repeat(rows, 1), [sampling] * rows, seeds, indices)
    counts = samples.ids.bincount(minlength=300)[places]
    assert counts.sum() == rows
    np.testing.assert_allclose(counts / rows, expected, atol=0.01)
    first = places.index(samples.ids[0])
    assert samples.logprobs[0].exp().item() == pytest.approx(expected[first].item(), 1e-5)


def test_logits_that_are_not_finite_give_a_valid_id_and_nan():
    samples = sample(torch.full((1, 300), torch.nan), [Sampling(1)], [0], [0])
    assert 0 <= samples.ids[0] < 300
    assert samples.logprobs.isnan().all()
