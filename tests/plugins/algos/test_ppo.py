"""Whole runs with a critic."""

import pytest
import scenarios
from ragged import Padded
from runs import lines, outcome, run_all
from safetensors.torch import load_file
from verl.trainer.ppo import core_algos
from verl.workers.config import ActorConfig

import rlcore
from rlcore.cli import main
from rlcore.data.episode_files import read_episodes
from rlcore.testing import tiny_model
from rlcore.testing.base import trajectories_of
from rlcore.testing.oracle import Oracle, assert_tensors_agree

KL = {"algorithm.kl_coef": 0.2, "algorithm.kl_in": "reward", "algorithm.kl_estimator": "k1"}
ADAPTIVE = KL | {"algorithm.kl_target": 0.01, "algorithm.kl_horizon": 20}


def ppo(folder):
    return scenarios.grpo(folder) | {"algorithm.mini_batch_size": 2, "critic.optim.lr": 3e-3, "trainer.logger": []}


def exported(checkpoint, out, role):
    assert not main(["export", str(checkpoint), str(out), "--role", role])
    return out


def critic_weights(run):
    return load_file(exported(run, run / "critic", "critic") / "model.safetensors")


def test_a_step_is_that_of_verl_on_the_exported_models(tmp_path, spy):
    algorithm = {"algorithm.mini_batch_size": None, "algorithm.entropy_coef": 0.05, "rollout.temperature": 0.7}
    saving = {"trainer.total_steps": 3, "trainer.save_freq": 2, "trainer.save_episodes": True}
    small = {"advantage.gamma": 0.9, "advantage.lam": 0.8, "engine.max_tokens_per_micro_batch": 100}
    result = rlcore.run("ppo", ppo(tmp_path) | KL | algorithm | saving | small | {"engine": spy})

    before = result.output_dir / "checkpoints/step_2"
    policy, reference = Oracle(exported(before, tmp_path / "policy", "policy")), Oracle(tmp_path / "base")
    critic = Oracle(exported(before, tmp_path / "critic", "critic"), value_head=True)
    groups = read_episodes(result.output_dir / "episodes/step_3.parquet", 3)
    batch, texts = Padded(groups), trajectories_of(groups)
    (logprobs, entropy), values = map(batch.pad, policy.score(texts, 0.7)), batch.pad(critic.values(texts))
    mask, old = batch.mask.float(), logprobs.detach()
    kl = core_algos.kl_penalty(old, batch.pad(reference.score(texts, 0.7)[0].detach()), "k1")
    rewards = batch.on_last_token([episode.score.reward for group in groups for episode in group.episodes]) - 0.2 * kl
    advantages, returns = core_algos.compute_gae_advantage_return(rewards, values.detach(), mask, 0.9, 0.8)
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True)
    loss, _ = core_algos.compute_policy_loss_vanilla(old, logprobs, advantages, mask, config=config)
    loss -= 0.05 * core_algos.agg_loss(entropy, mask, "token-mean")
    value_loss, _ = core_algos.compute_value_loss(values, returns, values.detach(), mask, 0.5)
    (loss + value_loss).backward()
    found = result.metrics[-1]
    assert found["kl"] == pytest.approx(kl[batch.mask].mean().item(), rel=1e-4)
    assert 0.01 < found["critic/value"] == pytest.approx(values[batch.mask].mean().item(), rel=1e-5)
    assert (found["loss"], found["critic/loss"]) == pytest.approx((loss.item(), value_loss.item()), rel=1e-5)
    assert_tensors_agree(spy.seen[-2], critic.gradients(), 1e-5)
    assert_tensors_agree(spy.seen[-1], policy.gradients(), 1e-5)


@pytest.mark.parametrize(
    "more", [{}, {"model.lora_rank": 4}, {"algorithm.kl_in": "loss", "algorithm.kl_estimator": "k3"}], ids=str
)
def test_resumed_run_is_the_uninterrupted_one_bit_for_bit(tmp_path, more):
    settings = ppo(tmp_path) | ADAPTIVE | {"critic.warmup_steps": 1, "trainer.save_freq": 4} | more
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    metrics = rlcore.run("ppo", settings | {"trainer.output_dir": whole}).metrics
    rlcore.run("ppo", settings | {"trainer.output_dir": resumed, "trainer.stop_after_step": 3})
    rlcore.run("ppo", settings | {"trainer.output_dir": resumed})
    assert metrics[-1]["kl_coef"] != 0.2
    assert outcome(resumed) == outcome(whole)
    assert_tensors_agree(critic_weights(resumed), critic_weights(whole), 0)


def test_warm_up_trains_only_the_critic_which_has_its_own_model_and_rate(tmp_path):
    critic = {"critic.path": tiny_model(tmp_path / "other", "qwen2", hidden_size=32), "critic.warmup_steps": 4}
    result = rlcore.run("ppo", ppo(tmp_path) | critic | {"trainer.save_freq": 4, "critic.optim.lr": 0.01})
    first, last = result.metrics[0], result.metrics[-1]
    assert_tensors_agree(
        *(load_file(f"{each}/model.safetensors") for each in (result.model_path, tmp_path / "base")), 0
    )
    assert (first["critic/value"], last["critic/lr"]) == (0, 0.01)
    assert last["critic/loss"] < first["critic/loss"] / 2
    assert critic_weights(result.output_dir)["score.weight"].shape == (1, 32)


def test_two_ranks_train_as_one(tmp_path):
    """With every role, and with groups that must stay whole."""
    steady = {"trainer.total_steps": 2, "trainer.save_freq": 2, "optim.eps": 1e-3}  # Adam would blow up rounding
    rows = [f'{{"question": "Q{i}", "chosen": "{"ab" * i}", "rejected": "{"c" * (30 - 4 * i)}"}}' for i in range(7)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    pairs = {f"data.{split}_files": str(tmp_path / "pairs.jsonl") for split in ("train", "val")}
    scorer = exported(rlcore.run("ppo", ppo(tmp_path / "a") | steady).output_dir, tmp_path / "scorer", "critic")
    model = {"reward": "combined", "reward.parts.reward_model.weight": 1, "reward_model.path": str(scorer)}
    jobs = {
        "ppo": ppo(tmp_path / "ppo") | ADAPTIVE,
        "dpo": scenarios.sft(tmp_path / "dpo") | pairs | {"data.train_batch_size": 5},
        "remax": scenarios.grpo(tmp_path / "remax") | model,
        "distill": scenarios.grpo(tmp_path / "distill") | {"teacher.path": str(tiny_model(tmp_path / "t", seed=1))},
    }
    spread = steady | {"engine.max_tokens_per_micro_batch": 48}
    run_all(tmp_path, [(recipe, settings | spread) for recipe, settings in jobs.items()], ranks=2)
    for recipe, settings in jobs.items():
        two, one = tmp_path / recipe / "run", tmp_path / recipe / "one"
        rlcore.run(recipe, settings | steady | {"trainer.output_dir": one})
        for found, expected in zip(outcome(two)[0], outcome(one)[0], strict=True):
            if expected["step"] <= 1:  # the policy equals the reference, so DPO's accuracy is the sign of rounding
                found, expected = ({k: v for k, v in line.items() if "accuracy" not in k} for line in (found, expected))
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), recipe
        assert lines(one / "metrics.jsonl")[-1]["grad_norm"] > 0
        assert_tensors_agree(*(load_file(run / "model/model.safetensors") for run in (two, one)), 1e-5)
    assert_tensors_agree(*(critic_weights(tmp_path / "ppo" / run) for run in ("run", "one")), 1e-5)


@pytest.mark.parametrize(
    ("recipe", "more", "message"),
    [
        ("ppo", {"critic.optim.rate": 1}, "Unknown key critic.optim.rate"),
        ("ppo", {"critic.path": "./absent"}, "critic.path: there is no folder"),
        ("grpo", {"critic.path": "./absent"}, "nothing in this recipe uses a critic"),
        ("distill", {}, "teacher.path is required"),
        ("spin", {"algorithm.aggregation": "token-mean"}, "right only with algorithm.aggregation=seq-mean-token-mean"),
        ("gdpo", {}, "advantage.parts is required"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, recipe, more, message):
    with pytest.raises(rlcore.UsageError, match=message):
        rlcore.run(recipe, scenarios.grpo(tmp_path) | {"algorithm.mini_batch_size": 2} | more)
