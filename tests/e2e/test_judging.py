"""What rewards see in a run, and what becomes of the episodes on which they fail."""

import math
from dataclasses import dataclass

import pytest
import scenarios
from runs import lines, weights
from scripted import says

import rlcore
from rlcore.builtin.agents import SingleTurn
from rlcore.builtin.losses import Clipped
from rlcore.data.episode_files import read_episodes
from rlcore.errors import Outage

ROWS = [{"question": f"Q{number}", "answer": number} for number in range(4)]


@pytest.fixture
def scripted(settings):
    return settings | {"data.train_files": ROWS, "data.val_files": ROWS, "rollout.n": 2, "trainer.total_steps": 1}


def number(solution_str):
    return float(solution_str)


def rewards(folder, split="train"):
    return [line["reward"] for line in lines(folder / f"samples/{split}_1.jsonl")]


@pytest.mark.parametrize(("good", "lowest"), [("1", 0), ("-2", -2)])
def test_reply_that_breaks_the_reward_gets_the_lowest_and_counts_in_validation(scripted, good, lowest):
    result = rlcore.run("grpo", scripted | says(good, "no number") | {"reward.function": number})
    assert set(rewards(result.output_dir)) == {float(good), lowest}
    last, mean = result.metrics[-1], (float(good) + lowest) / 2
    assert last["val/reward/mean"] == last["val/mean@1"] == last["val/reward/number/mean"] == mean
    assert last["val/reward/failed"] == 2 and (last["grad_norm"] > 0) == (good == "1")


def test_skip_leaves_failures_out_of_training_only_and_stop_ends_the_run(scripted, tmp_path):
    scripted |= says("1", "no number") | {"reward.function": number}
    result = rlcore.run("grpo", scripted | {"reward.on_error": "skip"})
    assert set(rewards(result.output_dir)) == {1, None} and result.metrics[-1]["val/reward/mean"] == 0.5
    with pytest.raises(rlcore.RunError, match="on_error=stop"):
        rlcore.run("grpo", scripted | {"reward.on_error": "stop", "trainer.output_dir": tmp_path / "other"})


def test_none_and_an_outage_are_not_the_models_fault_and_an_agents_error_is_wrong(scripted):
    def reward(ground_truth):
        if ground_truth == 1:
            raise Outage("the judge is down")
        return None if ground_truth == 2 else 1

    @dataclass
    class Raises(SingleTurn):
        async def __call__(self, prompt, policy):
            return await super().__call__(prompt, policy) if prompt.answer != 3 else {}["the agent's own mistake"]

    result = rlcore.evaluate("grpo", scripted | {"reward.function": reward, "agent": Raises})
    assert [line["reward"] for line in lines(result.output_dir / "samples/val_0.jsonl")] == [1, None, None, 0]
    assert result.metrics[0]["val/reward/mean"] == 0.5


@pytest.mark.parametrize("reply", ["inf", "-inf", "1e308"])
def test_reward_or_part_that_is_not_of_a_usable_size_is_an_error(scripted, reply):
    functions = [lambda solution_str: 1, number]
    result = rlcore.run("grpo", scripted | says("1", reply) | {"reward.function": functions})
    good, bad = lines(result.output_dir / "samples/train_1.jsonl")[:2]
    assert (good["reward"], bad["reward"]) == (2, 0) and "must lie within" in bad["error"]
    assert 0 < result.metrics[-1]["grad_norm"] < math.inf


@pytest.mark.parametrize("scorer", ["math", "gsm8k", "exact"])
def test_shipped_rewards_judge_the_answer_and_ones_own_see_all(scripted, scorer):
    form = {"math": "The answer is \\boxed{{{}}}.", "gsm8k": "#### {}", "exact": "{}"}[scorer].format
    texts = [f"<think>{form(5)} No.</think> {form(7)}", f"<think>{form(7)}</think>{form(5)}", f"<think>{form(7)}"]
    seen = []

    def own(solution_str, episode):
        seen.append((solution_str, episode.reply.reasoning))
        return 0

    rows = [{"question": f"Q{number}", "answer": 7} for number in range(3)]
    result = rlcore.evaluate(
        "grpo", scripted | says(*texts) | {"reward.function": [scorer, own], "data.val_files": rows}
    )
    assert [line["reward"] for line in lines(result.output_dir / "samples/val_0.jsonl")] == [1, 0, 0]
    assert seen == list(zip(texts, [f"{form(5)} No.", form(7), form(7)], strict=True))


def test_reward_in_trls_form_gets_every_turn_also_when_it_is_replayed(scripted, tmp_path):
    def double(n: int) -> int:
        """Doubles a number."""
        return 2 * n

    seen = []

    def reward(completions):
        seen.append(completions[0])
        return [0] * len(completions)

    call = '<tool_call>{"name": "double", "arguments": {"n": 2}}</tool_call>'
    rows = [{"prompt": [{"role": "user", "content": "Q"}]}]
    scripted |= says(call, call, "<think>Hm.</think>4", "4") | {"reward.function": reward, "data.val_files": None}
    scripted |= {"agent": "tool", "agent.tools": [double], "data.train_files": rows, "data.train_batch_size": 1}
    folder = rlcore.run("grpo", scripted | {"trainer.save_episodes": True}).output_dir
    function = {"name": "double", "arguments": {"n": 2}}
    assert seen == [
        [
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "name": "double", "content": "4"},
            {"role": "assistant", "content": "<think>Hm.</think>4", "reasoning_content": "Hm."},
        ]
    ]
    stored = read_episodes(folder / "episodes/step_1.parquet", 1)[0].episodes[0]
    assert (stored.completion, stored.answer) == (seen[0], "4")


def test_dapo_does_not_shape_validation(scripted):
    scripted |= {"reward.function": lambda solution_str: 1, "algorithm.mini_batch_size": None}
    scripted |= {"rollout.max_new_tokens": 3, "algorithm.max_refills": 0, "val.n": 2, "val.temperature": 1}
    last = rlcore.run("dapo", scripted).metrics[-1]
    assert last["reward/mean"] < 0.5 and last["val/reward/mean"] == last["val/pass@2"] == 1


def test_rows_that_a_reward_cannot_use_are_refused(scripted, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Q", "answer": 1}')
    (tmp_path / "b.jsonl").write_text('{"question": "R", "result": 1}')
    files = {"data.train_files": [str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")]}
    with pytest.raises(rlcore.UsageError, match=r"b.jsonl, line 1: it has no answer.*data.answer_key"):
        rlcore.run("grpo", scripted | files | {"reward.function": lambda solution_str, ground_truth: 0})

    scripted |= {"data.val_files": [{"question": "Which?", "choices": ["X", "Y"], "answer": 0}]}
    with pytest.raises(rlcore.UsageError, match=r"would not see the column choices.*ignore_columns"):
        rlcore.evaluate("grpo", scripted | {"reward.function": "exact"})
    named = {"reward.function": lambda completions, choices: [len(each) for each in choices]}
    assert rlcore.evaluate("grpo", scripted | named).metrics[0]["val/reward/mean"] == 2


@dataclass
class NotANumber(Clipped):
    def __call__(self, tokens):
        return super().__call__(tokens) * math.nan


@pytest.mark.parametrize("steps", [2, 50])
@pytest.mark.parametrize("fault", [{"loss": NotANumber}, {"reward.function": lambda solution_str: None}])
def test_run_that_cannot_learn_stops(settings, tmp_path, fault, steps):
    with pytest.raises(rlcore.RunError, match="Nothing was learnt"):
        rlcore.run("grpo", settings | fault | {"trainer.total_steps": steps})
    assert len(lines(tmp_path / "run/metrics.jsonl")) == min(steps, 3) and not (tmp_path / "run/model").exists()


def test_supervised_run_with_a_reward_samples_its_validation_with_that_steps_weights(tmp_path):
    rows = [{"question": f"Q{number}", "answer": "ok"} for number in range(8)]
    settings = scenarios.sft(tmp_path) | {"data.train_files": rows[:6], "data.val_files": rows[6:], "optim.lr": 1e-2}
    settings |= {"trainer.total_steps": 15, "trainer.test_freq": 5}
    scoring = {"reward.function": "exact", "reward.workers": 0, "val.max_new_tokens": 4}
    first, *_, last = rlcore.run("sft", settings | scoring).metrics
    assert (first["val/reward/mean"], last["val/reward/mean"]) == (0, 1) and last["val/loss"] < first["val/loss"]
    unscored = rlcore.run("sft", settings | {"trainer.output_dir": tmp_path / "unscored"})
    assert weights(unscored.model_path) == weights(tmp_path / "run/model")


def test_evaluation_keeps_every_episode(scripted):
    result = rlcore.evaluate("grpo", scripted | {"val.n": 128, "val.temperature": 1, "val.max_new_tokens": 1})
    assert len(lines(result.output_dir / "samples/val_0.jsonl")) == 512
