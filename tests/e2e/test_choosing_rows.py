from collections import Counter

import pytest
from runs import lines, weights

import rlcore
from rlcore.testing import tiny_model


def drawn(result):
    files = [result.output_dir / f"samples/train_{line['step']}.jsonl" for line in result.metrics]
    return [line["answer"] for file in files for line in lines(file)[::4]]


def test_mixture_draws_by_weight_and_each_set_has_its_own_epochs(settings):
    small, large = (
        [{"question": "Q", "answer": f"{name}{i}"} for i in range(size)] for name, size in (("s", 2), ("l", 50))
    )
    mixture = [{"path": small, "weight": 3}, {"path": large, "weight": 1}]
    counts = Counter(drawn(rlcore.run("grpo", settings | {"data.train_files": mixture, "data.train_batch_size": 8})))
    assert (counts.pop("s0"), counts.pop("s1")) == (6, 6)
    assert list(counts.values()) == [1] * 4


def test_weight_on_only_some_entries_is_refused(settings):
    rows = settings["data.train_files"]
    with pytest.raises(rlcore.UsageError, match="give every entry a weight"):
        rlcore.run("grpo", settings | {"data.train_files": [{"path": rows, "weight": 2}, rows]})


def test_curriculum_turns_to_the_rows_whose_rewards_differ(settings):
    def reward(completions, answer):
        return [index * (answer[0] <= 3) for index in range(len(completions))]

    settings |= {"reward.function": reward, "sampler": "curriculum", "sampler.floor": 1e-6, "trainer.total_steps": 12}
    assert set(drawn(rlcore.run("grpo", settings))[-6:]) == {1, 2, 3}


def test_replay_repeats_the_run_with_no_rollout_and_can_rescore(settings, tmp_path, monkeypatch):
    stored = rlcore.run(
        "grpo", settings | {"trainer.save_episodes": True, "rollout.top_p": 0.9, "rollout.temperature": 0.7}
    )
    monkeypatch.delattr("rlcore_fsdp.native.rollout.NativeRollout._load")
    settings |= {
        "source": "replay",
        "source.path": stored.output_dir,
        "reward.function": lambda completions, answer: answer,
    }
    uncorrected = {"correction.importance": None}  # whose weights would differ from 1 by rounding
    replayed = rlcore.run("grpo", settings | uncorrected | {"trainer.output_dir": tmp_path / "replayed"})
    assert weights(replayed.model_path) == weights(stored.model_path)
    rescored = rlcore.run("grpo", settings | {"trainer.output_dir": tmp_path / "rescored", "source.rescore": True})
    assert rescored.metrics[0]["reward/mean"] == pytest.approx(sum(drawn(stored)[:3]) / 3)


def test_replay_refuses_another_tokenizer(settings, tmp_path):
    stored = rlcore.run("grpo", settings | {"trainer.save_episodes": True})
    file = tiny_model(tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace('"<s>"', '"<start>"'))
    with pytest.raises(rlcore.UsageError, match="another tokenizer"):
        rlcore.run("grpo", settings | {"source": "replay", "source.path": stored.output_dir, "model.path": file.parent})
