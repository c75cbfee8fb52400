"""Whole batches, routing, overlong shaping, and the reward model against transformers' classifier."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from runs import lines, outcome
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from verl import DataProto
from verl.workers.reward_manager.dapo import DAPORewardManager

import rlcore
from rlcore import Score, UsageError
from rlcore.contracts import Extent
from rlcore.rewards import FunctionRewards
from rlcore.testing import tiny_model
from rlcore_algos.rewards.combined import Combined

ROWS = [{"question": f"Q{i}", "answer": i, "data_source": source} for i, source in enumerate(["sums", "chat", "sums"])]
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def settings(settings):
    return settings | {"data.train_files": ROWS, "rollout.stop_token_ids": list(range(2, 40)), "trainer.logger": []}


def samples(settings, recipe="grpo"):
    return lines(rlcore.run(recipe, settings).output_dir / "samples/train_1.jsonl")


def length(solution_str):
    return {"score": len(solution_str), "twice": 2 * len(solution_str)}


def seven(solution_str):
    return 7


def verls(data_sources, solution_strs, ground_truths, extra_infos):
    return [
        {"score": len(text) + truth, "seen": len(data_sources)}
        for text, truth in zip(solution_strs, ground_truths, strict=True)
    ]


def trls(completions, answer, log_metric):
    log_metric("seen", len(completions))
    return [len(turns) + truth for turns, truth in zip(completions, answer, strict=True)]


@pytest.mark.parametrize(("manager", "seen"), [("function", 4), ("batch", 12)])
def test_functions_on_lists_see_a_group_or_the_whole_batch(settings, manager, seen):
    chosen = {"reward": manager, "reward.function": [verls, trls, seven], "reward.weights": [1, 2, 3]}
    for line in samples(settings | chosen):
        own = len(line["response"]) + line["answer"]
        assert line["parts"] == {"verls": own, "trls": own, "seven": 7, "verls/seen": seen, "trls/seen": seen}
        assert line["reward"] == 3 * own + 21


def test_parts_score_their_data_sources_and_the_function_the_rest(settings):
    parts = {
        "talk": {"function": length, "data_sources": "chat", "weight": 2},
        "batch": {"name": "batch", "function": verls},
    }
    result = rlcore.run("grpo", settings | {"reward": "combined", "reward.function": seven, "reward.parts": parts})
    for line in lines(result.output_dir / "samples/train_1.jsonl"):
        size, is_chat = len(line["response"]), line["answer"] == 1
        assert line["reward"] == (2 * size if is_chat else 7) + size + line["answer"]
        assert ("seven" in line["parts"], "talk" in line["parts"]) == (not is_chat, is_chat)
    assert result.metrics[0]["reward/talk/length/twice/mean"] == 2 * result.metrics[0]["reward/talk/mean"] > 0


def test_code_digest_covers_the_users_functions_in_every_part():
    parts = {"talk": {"function": length}, "shipped": {"function": "exact"}}
    manager = Combined(function=seven, parts=parts)
    manager.prepare([], Extent(1, 1, 1))
    assert set(manager.code_digest()) == {"seven", "talk/length"}


def test_error_in_one_part_fails_the_episode(settings):
    def picky(ground_truth):
        return 1 / ground_truth

    found = samples(settings | {"reward": "combined", "reward.parts.picky.function": picky, "reward.overlong_limit": 8})
    assert [bool(line.get("error")) for line in found] == [line["answer"] == 0 for line in found]
    lowest = min(0, *(line["reward"] for line in found if line["answer"]))
    assert {line["reward"] for line in found if line["answer"] == 0} == {lowest}
    assert "ZeroDivisionError" in next(line["error"] for line in found if line["answer"] == 0)


@dataclass
class Counting(FunctionRewards):
    """Adds the number of batches that it has seen to its own scores."""

    batches = 0

    supports = {"batches"}

    async def score_batch(self, groups):
        self.batches += 1
        return [[Score(episode.score.reward + self.batches) for episode in group.episodes] for group in groups]

    def state(self):
        return self.batches

    def restore(self, state):
        self.batches = state


def test_any_manager_can_be_a_part_and_keeps_its_state(settings):
    settings |= {"reward": "combined", "reward.parts.count": {"name": f"{__file__}:Counting", "function": seven}}
    rlcore.run("grpo", settings | {"trainer.stop_after_step": 1})
    assert [line["reward/count/mean"] for line in rlcore.run("grpo", settings).metrics] == [8, 9]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {"reward.parts.a": {"function": "exact", "data_sources": ["sum"]}},
            "no row has the data_source sum. Did you mean sums",
        ),
        (
            {"reward.function": None, "reward.parts.a": {"function": "exact", "data_sources": "sums"}},
            "Nothing scores .*row 2",
        ),
        ({"reward.parts.a": {"function": "exact", "wait": 1}}, "Unknown key reward.parts.a.wait"),
        ({"reward.parts.a": {"function": "exact", "weight": "x"}}, "reward.parts.a.weight must be a number"),
        ({"reward.parts.jugde.url": "x"}, "reward.parts.jugde: .* Did you mean judge"),
        ({"reward.parts.odd_ids.function": "exact"}, "another label"),
        ({"reward.parts.reward_model": {}}, "reward_model.path is required"),
        ({"reward.overlong_buffer": 4}, "Set that limit"),
    ],
)
def test_bad_combination_is_refused(settings, more, message):
    with pytest.raises(UsageError, match=message):
        rlcore.run("grpo", settings | {"reward": "combined"} | more)


@pytest.mark.parametrize("buffer", [None, 7])
def test_overlong_penalty_is_verls(settings, buffer):
    def size(completion_ids):
        return list(map(len, completion_ids))

    shaping = {"reward.function": size, "reward.overlong_buffer": buffer, "reward.overlong_penalty": 0.7}
    settings["rollout.stop_token_ids"] = list(range(2, 16))
    found = samples(settings | shaping | {"rollout.max_new_tokens": 10, "algorithm.mini_batch_size": 3}, "dapo")
    sizes = torch.tensor([line["parts"]["size"] for line in found])
    ids, mask = torch.zeros(len(sizes), 11, dtype=torch.long), (torch.arange(11) <= sizes[:, None]).long()
    data = DataProto.from_dict(
        {"prompts": ids[:, :1], "responses": ids[:, 1:], "attention_mask": mask},
        {"reward_model": [{"ground_truth": each} for each in sizes.tolist()], "data_source": [""] * len(sizes)},
    )
    options = SimpleNamespace(enable=True, len=buffer or 2, penalty_factor=0.7, log=False)
    tokenizer = AutoTokenizer.from_pretrained(settings["model.path"])
    manager = DAPORewardManager(tokenizer, 0, lambda ground_truth, **_: ground_truth, "data_source", 10, options)
    assert [line["reward"] for line in found] == pytest.approx(manager(data).sum(1).tolist())
    assert {0, -0.7} <= {line["parts"]["overlong"] for line in found}


def classifier(folder, template=TEMPLATE, **config):
    """With a vocabulary and a template that are not the policy's."""
    tiny_model(folder, vocab_size=260, **config)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["user", "assistant"])
    tokenizer.chat_template = template
    (folder / "chat_template.jinja").unlink()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer, lambda ids: model(torch.tensor([ids])).logits.item()


def conversation(line):
    return [{"role": "user", "content": f"Q{line['answer']}"}, {"role": "assistant", "content": line["response"]}]


@pytest.mark.parametrize("config", [{}, {"architecture": "qwen2", "pad_token_id": 1}, {"template": None}], ids=str)
def test_reward_model_gives_the_classifiers_scores(settings, tmp_path, config):
    tokenizer, score = classifier(tmp_path / "judge", **config)
    del settings["reward.function"]
    found = samples(settings | {"reward": "reward_model", "reward_model.path": tmp_path / "judge"})
    assert len({line["reward"] for line in found}) > 6
    for line in found:
        plain = f"Q{line['answer']}\n\n{line['response']}"
        encoded = tokenizer.apply_chat_template(conversation(line)) if tokenizer.chat_template else tokenizer(plain)
        assert line["reward"] == pytest.approx(score(encoded["input_ids"]), abs=1e-5)


@pytest.mark.parametrize("truncation", ["fail", "left"])
def test_reward_model_beside_a_function_and_past_its_context(settings, tmp_path, truncation):
    tokenizer, score = classifier(tmp_path / "judge", max_position_embeddings=20)
    part = {"reward.parts.reward_model": {"weight": 0.5, "truncation": truncation}, "reward.function": seven}
    found = samples(settings | part | {"reward": "combined", "reward_model.path": tmp_path / "judge"})
    texts = [tokenizer.apply_chat_template(conversation(line))["input_ids"] for line in found]
    assert min(map(len, texts)) <= 20 < max(map(len, texts))
    for line, ids in zip(found, texts, strict=True):
        if len(ids) > 20 and truncation == "fail":
            assert line["reward"] == 0  # it counts against the model
            assert "exceed 20" in line["error"]
        else:
            assert line["reward"] == pytest.approx(7 + 0.5 * score(ids[-20:]), abs=1e-5)


def test_reward_model_reads_a_spelled_out_end_token_as_text(settings, tmp_path):
    @dataclass
    class Forger:
        async def __call__(self, prompt, policy):
            await policy.generate(trajectory := rlcore.Trajectory(prompt.token_ids))
            return rlcore.Episode([trajectory], "a</s>b")

    tokenizer, score = classifier(tmp_path / "judge")
    del settings["reward.function"]
    line = samples(settings | {"reward": "reward_model", "reward_model.path": tmp_path / "judge", "agent": Forger})[0]
    pieces = [f"[user] Q{line['answer']}</s>[assistant] a<", "/s>b</s>"]
    ids = [i for piece in pieces for i in tokenizer.encode(piece, add_special_tokens=False)]
    assert line["reward"] == pytest.approx(score(ids), abs=1e-5)


@pytest.mark.parametrize(("reasoning", "text"), [(False, "b"), (True, "<think>a</think>b")])
def test_reward_model_reads_the_reasoning_only_if_asked(settings, tmp_path, reasoning, text):
    @dataclass
    class Thinker:
        async def __call__(self, prompt, policy):
            await policy.generate(trajectory := rlcore.Trajectory(prompt.token_ids))
            return rlcore.Episode([trajectory], "<think>a</think>b")

    tokenizer, score = classifier(tmp_path / "judge")
    del settings["reward.function"]
    chosen = {"reward": "reward_model", "reward.reasoning": reasoning, "reward_model.path": tmp_path / "judge"}
    line = samples(settings | chosen | {"agent": Thinker})[0]
    ids = tokenizer.apply_chat_template(conversation(line | {"response": text}))["input_ids"]
    assert line["reward"] == pytest.approx(score(ids), abs=1e-5)


def test_command_line_and_written_config_give_the_same_evaluation(settings, tmp_path):
    classifier(tmp_path / "judge")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    keys = [f"model.path={settings['model.path']}", f"data.val_files={tmp_path}/rows.jsonl", "rollout.max_new_tokens=5"]
    keys += ["reward.function=exact", "reward.workers=0", f"reward_model.path={tmp_path}/judge"]
    keys += ["reward.parts.reward_model.weight=0.5", "reward.parts.reward_model.data_sources=[chat]"]
    first = rlcore.evaluate("dapo", [*keys, f"trainer.output_dir={tmp_path}/a"])
    again = rlcore.evaluate(first.output_dir / "config.yaml", [f"trainer.output_dir={tmp_path}/b"])
    assert outcome(again.output_dir) == outcome(first.output_dir)
    (found,) = first.metrics
    assert found["val/reward/overlong/mean"] == -1
    assert found["val/chat/mean@1"] == pytest.approx(0.5 * found["val/reward/reward_model/mean"])


def test_language_model_is_refused_as_a_reward_model(settings):
    del settings["reward.function"]
    with pytest.raises(UsageError, match="Give a sequence classifier"):
        rlcore.run("grpo", settings | {"reward": "reward_model", "reward_model.path": settings["model.path"]})
