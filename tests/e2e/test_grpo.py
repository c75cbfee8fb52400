"""Whole runs in this process, on a tiny model."""

import asyncio
import math
from dataclasses import dataclass

import pytest
import torch
from runs import GSM8K, lines, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlcore
from rlcore.builtin.advantages import Grpo
from rlcore.cli import main
from rlcore.testing import ARCHITECTURES, tiny_model
from rlcore.testing.oracle import Oracle


def test_learns_and_leaves_a_complete_folder(settings, capsys):
    settings |= {"data.val_files": settings["data.train_files"], "val.temperature": 1, "val.n": 4}
    result = rlcore.run("grpo", settings | {"trainer.total_steps": 25, "trainer.test_freq": 10, "optim.lr": 1e-2})
    validated = {line["step"]: line["val/reward/mean"] for line in result.metrics if "val/count" in line}
    assert list(validated) == [0, 10, 20, 25]
    assert validated[0] < 0.6 < 0.85 < validated[25]
    assert lines(result.output_dir / "metrics.jsonl") == result.metrics
    promised = {"loss", "grad_norm", "lr", "reward/mean", "reward/failed", "logprob_gap/mean", "tokens/generated"}
    assert promised | {"time/step", "time/generate", "time/train"} <= set(result.metrics[1])
    assert {"step", "prompt", "response", "reward"} <= set(lines(result.output_dir / "samples/train_1.jsonl")[0])
    assert "step 25/25  0:00:00 left" in capsys.readouterr().out

    assert AutoTokenizer.from_pretrained(result.model_path).chat_template
    again = rlcore.evaluate("grpo", settings | {"model.path": result.model_path})
    assert again.metrics[0]["val/reward/mean"] == validated[25]
    assert lines(result.output_dir / "metrics.jsonl") == result.metrics


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_two_runs_with_one_seed_are_equal_and_their_model_loads(settings, tmp_path, architecture):
    settings |= {"model.path": tiny_model(tmp_path / "model", architecture), "rollout.max_new_tokens": 30}
    first, second, other = (
        rlcore.run("grpo", settings | {"trainer.output_dir": tmp_path / name, "trainer.seed": seed})
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert weights(first.model_path) == weights(second.model_path) != weights(other.model_path)
    assert lines(tmp_path / "a/samples/train_2.jsonl") == lines(tmp_path / "b/samples/train_2.jsonl")
    assert max(line["logprob_gap/max"] for line in first.metrics) < 1e-4
    assert weights(first.model_path).keys() == weights(tmp_path / "model").keys()
    assert not any(AutoModelForCausalLM.from_pretrained(first.model_path, output_loading_info=True)[1].values())


@pytest.mark.parametrize("sampling", [{"rollout.temperature": 0.6}, {"rollout.top_k": 2}, {"rollout.top_p": 0.5}])
def test_ratio_to_the_sampler_is_one_under_unchanged_weights(settings, sampling):
    assert max(line["logprob_gap/max"] for line in rlcore.run("grpo", settings | sampling).metrics) < 1e-4


@dataclass
class Recording:
    """A loss that keeps what it is shown."""

    keep: object

    def __call__(self, tokens):
        self.keep(tokens)
        return -tokens.advantages * tokens.logprobs


def test_mini_batches_and_epochs_keep_the_old_and_reference_logprobs(settings):
    seen = []
    algorithm = {"algorithm.mini_batch_size": 2, "algorithm.epochs": 2, "algorithm.kl_coef": 0.1}
    first, second = rlcore.run("grpo", settings | algorithm | {"loss": Recording(seen.append)}).metrics
    assert [int(tokens.sequence.max()) + 1 for tokens in seen] == [8, 4] * 4
    moved = [(tokens.logprobs - tokens.old_logprobs).abs().max() > 1e-4 for tokens in seen]
    assert moved == [False, True, True, True] * 2
    assert [(tokens.ref_logprobs - tokens.old_logprobs).abs().max() > 1e-4 for tokens in seen] == [False] * 4 + [
        True
    ] * 4
    assert 0 < first["kl"] < second["kl"]


@pytest.mark.parametrize("failure", [None, math.nan])
def test_failed_episode_is_left_out_of_the_baseline_and_counted(settings, failure):
    seen = []
    settings |= {"rollout.n": 3, "reward.function": lambda completions: [1, failure, 0], "rollout.max_new_tokens": 1}
    line = rlcore.run("grpo", settings | {"loss": Recording(seen.append)}).metrics[0]
    assert (line["reward/mean"], line["reward/failed"], line["tokens/trained"]) == (0.5, 3, 6)
    assert seen[0].advantages.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5)] * 3, 1e-4)


def test_reward_that_always_raises_stops_the_run_with_its_traceback(settings):
    with pytest.raises(rlcore.RunError, match=r"(?s)test_grpo\.py.*ZeroDivisionError"):
        rlcore.run("grpo", settings | {"reward.function": lambda solution_str: 1 / 0})


def test_reward_that_starts_to_fail_costs_no_finished_step(settings, tmp_path):
    def reward(completions, trainer_state):
        return [len(text) / (trainer_state.epoch == 0) for text in completions]

    with pytest.raises(rlcore.RunError, match="ZeroDivisionError"):
        rlcore.run("grpo", settings | {"reward.function": reward})
    assert (tmp_path / "run/checkpoints/step_1/manifest.json").exists()


@dataclass
class Infinite(Grpo):
    def __call__(self, scored):
        return super().__call__(scored) * math.inf


@pytest.mark.parametrize(
    ("change", "warning"),
    [({"reward.function": lambda solution_str: None}, "no token to train on"), ({"advantage": Infinite}, "not finite")],
)
def test_batch_that_cannot_train_warns_and_changes_no_weight(settings, caplog, change, warning):
    settings |= {"optim.weight_decay": 0.1, "trainer.stop_after_step": 1, "checkpoint.save_contents": ["hf_model"]}
    result = rlcore.run("grpo", settings | change)
    assert warning in caplog.text
    assert weights(result.output_dir / "checkpoints/step_1/hf_model") == weights(settings["model.path"])


def test_end_token_is_trained_on_though_it_is_the_pad_token(settings):
    ended = []

    def reward(completion_ids):
        ended.extend(ids for ids in completion_ids if ids[-1] == 1)
        return [float(ids[-1] == 1) for ids in completion_ids]

    settings |= {"reward.function": reward, "rollout.max_new_tokens": 60, "rollout.n": 16, "trainer.total_steps": 3}
    result = rlcore.run("grpo", settings)
    assert ended
    assert all(line["tokens/trained"] == line["tokens/generated"] for line in result.metrics)
    before, after = (
        Oracle(path).logits(ended).softmax(-1)[..., 1].mean() for path in (settings["model.path"], result.model_path)
    )
    assert after > before


@dataclass
class Retokenising:
    async def __call__(self, prompt, policy):
        await policy.generate(trajectory := rlcore.Trajectory(prompt.token_ids))
        trajectory.token_ids[trajectory.trained] = 5
        return rlcore.Episode([trajectory])


def test_large_gap_between_sampler_and_trainer_stops_the_run(settings):
    with pytest.raises(rlcore.RunError, match="Likely causes"):
        rlcore.run("grpo", settings | {"agent": Retokenising})


def test_runs_inside_a_notebooks_event_loop_and_covers_each_row_once_an_epoch(settings):
    async def cell():
        return rlcore.run("grpo", settings | {"trainer.total_steps": None, "trainer.total_epochs": 2})

    result = asyncio.run(cell())
    answers = [
        line["answer"] for step in range(1, 8) for line in lines(result.output_dir / f"samples/train_{step}.jsonl")
    ]
    first, second = answers[:40:4], answers[40::4]
    assert sorted(first) == sorted(second) == list(range(1, 11))
    assert first != second


def test_saved_config_runs_again_and_never_overwrites_a_run(settings, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("question,answer\nOne?,1\nTwo?,2\n")
    settings |= {"data.train_files": tmp_path / "rows.csv", "reward.function": "rlcore.testing.runtime:odd_ids"}
    config = str(rlcore.run("grpo", settings | {"reward.workers": 0}).output_dir / "config.yaml")
    assert main(["run", config, "trainer.seed=1"]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert main(["run", config, f"trainer.output_dir={tmp_path / 'again'}"]) == 0
    assert weights(tmp_path / "again/model") == weights(tmp_path / "run/model")


def test_bf16_model_is_saved_in_bf16(settings):
    result = rlcore.run("grpo", settings | {"model.dtype": "bfloat16"})
    assert AutoModelForCausalLM.from_pretrained(result.model_path).dtype == torch.bfloat16
    assert max(line["logprob_gap/mean"] for line in result.metrics) < 0.02


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
@pytest.mark.parametrize("recipe", ["grpo", "gsm8k"])
def test_gsm8k_needs_no_conversion(settings, recipe):
    settings |= {"data.train_files": GSM8K, "data.val_files": None, "reward.function": "gsm8k"}
    result = rlcore.run(recipe, settings)
    assert [line["reward/failed"] for line in result.metrics] == [0, 0]
    assert ("#### 42" in lines(result.output_dir / "samples/train_1.jsonl")[0]["prompt"]) == (recipe == "gsm8k")
