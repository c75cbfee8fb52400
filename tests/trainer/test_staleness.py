"""Sampling ahead of training, with weights that change under running episodes."""

import asyncio
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from runs import lines
from slow_agents import Waits
from transformers import AutoModelForCausalLM, AutoTokenizer
from versions import assert_sampled_by_their_versions

import rlcore
from rlcore.data.episode_files import read_episodes
from rlcore.testing.runtime import tiny_run
from rlcore_fsdp.native.rollout import NativeRollout

STEPS = 6


@dataclass
class Unhurried(NativeRollout):
    """Still samples when an update comes."""

    def _new_scheduler(self, transformer):

        scheduler = super()._new_scheduler(transformer)
        step = scheduler.step
        scheduler.step = lambda: time.sleep(0.02) or step()
        return scheduler


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = tiny_run(tmp_path_factory.mktemp("stale"))
    settings |= {"algorithm.max_staleness": 2, "agent": Waits(0.15), "rollout": Unhurried, "rollout.max_new_tokens": 36}
    settings |= {"trainer.total_steps": STEPS, "optim.lr": 1e-2, "rollout.temperature": 0.8}
    settings |= {"trainer.save_episodes": True, "trainer.save_freq": 1, "trainer.test_freq": 2, "val.temperature": 0}
    settings |= {"checkpoint.save_contents": ["model", "extra", "hf_model"]}
    return settings | {"data.val_files": settings["data.train_files"][:3], "data.val_overlap": "keep"}


@pytest.fixture(scope="module")
def folder(run):
    return rlcore.run("grpo", run).output_dir


def test_each_token_has_the_logprob_of_the_version_that_it_names(run, folder):
    assert assert_sampled_by_their_versions(folder, run["model.path"], staleness=2) > 0


def test_metrics_tell_of_staleness_and_correction_is_on(folder):
    metrics = lines(folder / "metrics.jsonl")[1:]
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert metrics[0]["staleness/max"] == 0
    assert max(line["staleness/max"] for line in metrics) == 2
    assert sum(line["episodes/partial"] for line in metrics) > 0
    assert all(0 <= line[f"perf/{side}_idle"] <= 1 for line in metrics for side in ("trainer", "rollout"))
    assert metrics[-1]["correction/kl"] > 1e-4 > metrics[0]["correction/kl"]


def test_validation_beside_training_is_of_its_own_steps_weights(run, folder, tmp_path):
    for step in (2, 4):
        model = {"model.path": str(folder / f"checkpoints/step_{step}/hf_model"), "trainer.output_dir": tmp_path}
        (alone,) = rlcore.evaluate("grpo", run | model | {"rollout": "native", "agent": Waits(0)}).metrics
        assert lines(folder / "metrics.jsonl")[step]["val/reward/mean"] == alone["val/reward/mean"]
        assert lines(folder / f"checkpoints/step_{step}/metrics.jsonl") == lines(folder / "metrics.jsonl")[: step + 1]


def test_batches_hold_the_prompts_of_a_synchronous_run(run, folder, tmp_path):
    quick = {"algorithm.max_staleness": 0, "rollout": "native", "agent": "single_turn", "trainer.save_freq": 0}
    rlcore.run("grpo", run | quick | {"trainer.output_dir": tmp_path})
    assert lines(folder / "ledger.jsonl") == lines(tmp_path / "ledger.jsonl")


def test_gradient_of_stale_episodes_is_weighted_by_their_probability_ratio(run, folder):
    model = AutoModelForCausalLM.from_pretrained(folder / f"checkpoints/step_{STEPS - 1}/hf_model")
    loss, count = 0, 0
    for group in read_episodes(folder / f"episodes/step_{STEPS}.parquet", STEPS):
        rewards = torch.tensor([episode.score.reward for episode in group.episodes])
        for episode, advantage in zip(group.episodes, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            ids = torch.tensor((t := episode.trajectories[0]).token_ids).long()
            own = (model(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1).gather(1, ids[1:, None])[t.trained[1:], 0]
            weights = (own.detach() - torch.tensor(t.logprobs)).exp().clamp(max=2)
            loss, count = loss - (weights * advantage * own).sum(), count + len(own)
    (loss / count).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert lines(folder / "metrics.jsonl")[-1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_sync_that_does_nothing_stops_a_stale_run(settings):
    @dataclass
    class Deaf(NativeRollout):
        async def update_weights(self, buckets, version):
            self._version = version

    with pytest.raises(rlcore.RunError, match="After a weight sync"):
        rlcore.run("grpo", settings | {"rollout": Deaf, "algorithm.max_staleness": 1, "optim.lr": 1e-2})


def test_source_without_a_sampler_refuses_staleness(settings):
    with pytest.raises(rlcore.UsageError, match="cannot sample ahead"):
        rlcore.run("sft", {key: settings[key] for key in ("model.path",)} | {"algorithm.max_staleness": 1})


@pytest.mark.parametrize(("stop", "expected"), [((), "abcdefghij"), (("fgh",), "abcdefgh")])
def test_budget_and_stop_string_hold_across_an_abort(settings, stop, expected):
    tokenizer, budgets = AutoTokenizer.from_pretrained(settings["model.path"]), []
    ids = tokenizer.encode("abcdefghijklmnop", add_special_tokens=False)

    async def answer(request):
        budgets.append(budget := request.sampling.max_new_tokens)
        own = ids[:6] if len(budgets) == 1 else ids[6 : 6 + budget]
        reason = "abort" if len(budgets) == 1 else "length"
        return rlcore.Generation(own, [-i / 100 for i in own], [len(budgets)] * len(own), reason)

    policy, trajectory = rlcore.Policy(answer, tokenizer, rlcore.Sampling(10), 99, 0), rlcore.Trajectory([0, 5])
    assert asyncio.run(policy.generate(trajectory, stop=stop)) == (expected, "stop" if stop else "length")
    assert budgets == [10, 4]
    assert trajectory.trained.tolist() == [False] * 2 + [True] * len(expected)
    assert trajectory.versions.tolist() == [1] * 6 + [2] * (len(expected) - 6)
    np.testing.assert_allclose(trajectory.logprobs, trajectory.token_ids[2:] / -100)
