"""The rollout contract."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from rlcore.config import ModelConfig
from rlcore.contracts import Rollout, RolloutCapability, RolloutSetup, supports
from rlcore.episodes import Generation, Request, Sampling, Trajectory
from rlcore.model import Model
from rlcore.runtime.concurrency import gather
from rlcore.testing.base import ModelSuite
from rlcore.testing.oracle import Oracle


class Driver:
    """A started rollout, for tests that are not coroutines."""

    def __init__(self, rollout: Rollout, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self.rollout, self.wait = rollout, wait

    def generate(self, requests: Sequence[Request]) -> list[Generation]:
        return self.wait(gather(map(self.rollout.generate, requests)))


def requests_for(sampling: Sampling, prompts: Sequence[int] = (150, 1, 64, 65), samples: int = 3) -> list[Request]:
    """For random prompts of the given lengths. A prompt's later samples have smaller budgets."""
    draw = np.random.default_rng(0)
    return [
        Request(ids, replace(sampling, max_new_tokens=max(sampling.max_new_tokens >> i, 1)), int(draw.integers(2**63)))
        for ids in [draw.integers(2, 258, length, np.int32) for length in prompts]
        for i in range(samples)
    ]


class RolloutSuite(ModelSuite):
    @contextmanager
    def started(self, folder: Path, **setup: Any) -> Iterator[Driver]:
        rollout, model = self.fresh(), Model.open(ModelConfig(str(folder)))
        with asyncio.Runner() as runner:
            try:
                runner.run(rollout.start(RolloutSetup(model, self.device, self.dtype, **setup)))
                yield Driver(rollout, runner.run)
            finally:
                runner.run(rollout.close())

    def assert_sampled_from(self, folder: Path, requests: Sequence[Request], outputs: Sequence[Generation]) -> None:
        trajectories = [Trajectory(request.token_ids) for request in requests]
        for trajectory, output in zip(trajectories, outputs, strict=True):
            trajectory.add_generation(output)
        with torch.no_grad():
            expected, _ = Oracle(folder).score(trajectories, requests[0].sampling.temperature)
        self.assert_logprobs_agree(np.concatenate([t.logprobs for t in trajectories]), expected)

    def test_logprobs_are_those_of_transformers_after_temperature(self, each_model: Path) -> None:
        requests = requests_for(Sampling(70, temperature=0.6))
        with self.started(each_model) as driver:
            outputs = driver.generate(requests)
        assert [len(output.token_ids) for output in outputs] == [r.sampling.max_new_tokens for r in requests]
        assert {output.finish_reason for output in outputs} == {"length"}
        self.assert_sampled_from(each_model, requests, outputs)

    def test_seed_decides_the_sample(self, model: Path) -> None:
        requests = [replace(requests_for(Sampling(8))[0], seed=seed) for seed in range(6)]
        with self.started(model) as driver:
            first, again = driver.generate(requests), driver.generate(requests)
            (alone,) = driver.generate(requests[3:4])
        for one, other in zip(first, again, strict=True):  # a server batches what has arrived, which changes rounding
            assert one == (
                other if supports(self.component, RolloutCapability.EMBEDDED) else replace(other, logprobs=one.logprobs)
            )
            self.assert_logprobs_agree(one.logprobs, torch.tensor(other.logprobs))
        assert len({tuple(output.token_ids) for output in first}) == len(requests)
        assert alone.token_ids == first[3].token_ids or self.dtype != torch.float32

    @pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.3), (20, 0.5)])
    def test_kept_ids_are_the_top_ones(self, model: Path, top_k: int, top_p: float) -> None:
        if not supports(self.component, RolloutCapability.KEPT_IDS):
            pytest.skip("kept_ids is not declared")
        requests = requests_for(Sampling(6, 0.7, top_k, top_p, return_kept_ids=True))
        with self.started(model, kept_ids=True) as driver:
            outputs = driver.generate(requests)
        self.assert_sampled_from(model, requests, outputs)
        logits = Oracle(model).logits([requests[0].token_ids])[0, -1] / 0.7
        best, ids = logits.topk(top_k or len(logits))
        probabilities = (
            logits.softmax(0)[ids] if supports(self.component, RolloutCapability.TOP_P_OF_ALL) else best.softmax(0)
        )
        expected = ids[: int((probabilities.cumsum(0) < top_p).sum()) + 1].tolist()
        assert outputs[0].kept_ids
        assert len(set(outputs[0].kept_ids[0].tolist()) ^ set(expected)) <= (0 if self.dtype == torch.float32 else 2)

    def test_experts_are_those_that_the_model_chooses(self, each_model: Path) -> None:
        oracle, requests = Oracle(each_model), requests_for(Sampling(6, return_experts=True), [70])
        if not (
            supports(self.component, RolloutCapability.EXPERTS) and hasattr(oracle.model.config, "num_experts_per_tok")
        ):
            pytest.skip("experts is not declared, or the model is dense")
        with self.started(each_model, experts=True) as driver:
            outputs = driver.generate(requests) + driver.generate(requests)  # the second time from the cache
        for request, output in zip(requests * 2, outputs, strict=True):
            expected, layers = oracle.experts([*request.token_ids, *output.token_ids[:-1]]), list(oracle.routers)
            assert output.experts is not None
            agreeing = (np.sort(output.experts) == expected.numpy())[:, layers].all(2).mean()
            assert agreeing == 1 if self.dtype == torch.float32 else agreeing > 0.9

    def test_greedy_takes_the_likeliest_token(self, model: Path) -> None:
        (request,) = requests_for(Sampling(8, temperature=0), [20], 1)
        with self.started(model) as driver:
            (output,) = driver.generate([request])
        logits = Oracle(model).logits([[*request.token_ids, *output.token_ids]])[0, 19:-1]
        self.assert_logprobs_agree(logits[range(8), output.token_ids], logits.max(1).values)

    def test_stop_token_and_stop_string_end_a_sample_and_stay_in_it(self, model: Path) -> None:
        (request,) = requests_for(Sampling(60), [20], 1)
        tokenizer = Model.open(ModelConfig(str(model))).tokenizer
        with self.started(model) as driver:
            ids = driver.generate([request])[0].token_ids
            pairs = [tokenizer.decode(ids[index : index + 2]) for index in range(len(ids) - 1)]
            text = next(pair for pair in pairs if len(pair) == 2 and pair.isascii())
            for stop, end in (
                ({"stop_token_ids": (ids[5],)}, ids.index(ids[5]) + 1),
                ({"stop": (text,)}, pairs.index(text) + 2),
            ):
                (output,) = driver.generate([replace(request, sampling=replace(request.sampling, **stop))])
                assert (output.token_ids, output.finish_reason) == (ids[:end], "stop")

    def test_new_weights_leave_no_stale_cache(self, each_model: Path, architecture: str, tmp_path: Path) -> None:
        other, requests = self.write_model(tmp_path / "other", architecture, seed=1), requests_for(Sampling(4))
        with self.started(each_model) as driver:
            driver.generate(requests)
            driver.wait(driver.rollout.sleep())
            driver.wait(driver.rollout.wake())
            driver.wait(driver.rollout.update_weights(({k: v} for k, v in Oracle(other).weights().items()), 3))
            outputs = driver.generate(requests)
        self.assert_sampled_from(other, requests, outputs)
        assert {version for output in outputs for version in output.versions} == {3}

    def test_update_that_leaves_a_weight_out_is_refused(self, model: Path) -> None:
        weights = Oracle(model).weights()
        name, _ = weights.popitem()
        with self.started(model) as driver, pytest.raises(Exception, match=name):
            driver.wait(driver.rollout.update_weights([weights], 1))

    def test_pause_aborts_with_the_output_so_far_and_holds_new_requests(self, model: Path) -> None:
        (long,), (short,) = requests_for(Sampling(900), [10], 1), requests_for(Sampling(2), [10], 1)

        async def interrupt(rollout: Rollout) -> tuple[Generation, Generation]:
            first, running = (asyncio.ensure_future(rollout.generate(request)) for request in (short, long))
            await asyncio.wait([first], timeout=1)
            await rollout.pause()
            held = asyncio.ensure_future(rollout.generate(short))
            assert not (await asyncio.wait([held], timeout=0.2))[0]
            await rollout.resume()
            return await running, await held

        with self.started(model) as driver:
            driver.generate([short])  # pays for any compiling
            aborted, later = driver.wait(interrupt(driver.rollout))
        assert (aborted.finish_reason, later.finish_reason) == ("abort", "length")
        assert len(aborted.token_ids) == len(aborted.logprobs) == len(aborted.versions) < 900
        self.assert_sampled_from(model, [long, short], [aborted, later])
