"""What algorithms ask of the sampled batch: refills, greedy baselines, correction, and validation at k."""

import itertools
from statistics import fmean

import numpy as np
import pytest
import torch
from runs import lines, outcome, weights
from transformers import AutoTokenizer

import rlcore
from rlcore import Episode, Group, Prompt, Score, UsageError
from rlcore.data.episode_files import read_episodes
from rlcore.testing import tiny_model
from rlcore.testing.base import trajectories_of
from rlcore.testing.oracle import Oracle
from rlcore.trainer.recording.validation import metrics_at_k
from rlcore_algos.returns import Remax

DAPO = {"algorithm.mini_batch_size": 3, "sampler": "sequential", "rollout.stop_token_ids": list(range(2, 40))}


def varies_in_every_third_row(completions, answer):
    return [index * (answer[0] % 3 == 0) for index in range(len(completions))]


def test_dapo_trains_on_a_full_batch_of_groups_that_vary_before_shaping_and_resumes(settings, tmp_path):
    settings |= DAPO | {"reward.function": varies_in_every_third_row, "trainer.save_episodes": True}
    result = rlcore.run("dapo", settings)
    drawn = [line["answer"] for line in lines(result.output_dir / "samples/train_1.jsonl")[::4]]
    trained = read_episodes(result.output_dir / "episodes/step_1.parquet", 1)
    assert drawn == list(range(1, 10))
    assert [group.prompt.answer for group in trained] == [3, 6, 9]
    assert result.metrics[0]["groups/dropped"] == 6
    assert result.metrics[0]["tokens/trained"] == sum(t.trained.sum() for t in trajectories_of(trained))
    for stop in (1, None):
        rlcore.run("dapo", settings | {"trainer.output_dir": tmp_path / "again", "trainer.stop_after_step": stop})
    assert outcome(tmp_path / "again") == outcome(result.output_dir)


def test_refills_are_bounded_and_a_batch_without_signal_changes_nothing(settings, caplog):
    result = rlcore.run(
        "dapo", settings | DAPO | {"reward.function": lambda solution_str: 1, "algorithm.max_refills": 2}
    )
    assert [(line["groups/dropped"], line["tokens/trained"]) for line in result.metrics] == [(9, 0)] * 2
    assert weights(result.model_path) == weights(settings["model.path"])
    assert "Only 0 of 9 groups vary" in caplog.text


def test_filter_goes_on_past_a_later_batch_without_its_part(settings, tmp_path):
    def early(completions, trainer_state):
        return [None if trainer_state.global_step else index for index in range(len(completions))]

    settings |= {"reward.function": [early, settings["reward.function"]], "algorithm.max_refills": 0}
    assert rlcore.run("grpo", settings | {"algorithm.filter_groups": "early"}).metrics[1]["groups/dropped"] == 3
    with pytest.raises(UsageError, match=r"no part erly\. Did you mean early"):
        rlcore.run("grpo", settings | {"algorithm.filter_groups": "erly", "trainer.output_dir": tmp_path / "b"})


def test_remaxs_baseline_is_the_models_greedy_episode(settings):
    seen = []

    class Watched(Remax):
        def __call__(self, scored):
            seen.extend(scored.groups)
            return super().__call__(scored)

    rlcore.run("remax", settings | {"advantage": Watched, "trainer.total_steps": 1})
    model = Oracle(settings["model.path"]).model
    assert len(seen) == 3
    for group in seen:
        prompt = torch.tensor(group.prompt.token_ids[None]).long()
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False)[0]
        assert group.greedy.trajectories[0].token_ids.tolist() == expected.tolist()
        assert group.greedy.score.reward == pytest.approx((expected[prompt.shape[1] :] % 2).float().mean())


def test_correction_of_another_models_episodes_weights_the_gradient(settings, tmp_path):
    stored = rlcore.run("grpo", settings | {"trainer.save_episodes": True, "trainer.total_steps": 1}).output_dir
    other = tiny_model(tmp_path / "other", seed=1)
    replay = settings | {"source": "replay", "source.path": stored, "model.path": other, "trainer.total_steps": 1}
    replay |= {"advantage": "constant", "trainer.output_dir": tmp_path / "replay"}
    texts, oracle = trajectories_of(read_episodes(stored / "episodes/step_1.parquet", 1)), Oracle(other)
    ratio = (oracle.score(texts)[0] - torch.from_numpy(np.concatenate([t.logprobs for t in texts]))).exp()
    capped = ratio.detach().clamp(max=1.2)  # which is what the clip does to a positive advantage, but for the gradient

    (found,) = rlcore.run("grpo", replay | {"correction.importance": "token", "correction.cap": 1.2}).metrics
    gradient = torch.autograd.grad(-(capped * ratio.log()).mean(), list(oracle.model.parameters()))
    assert found["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradient).item(), rel=1e-5)
    assert found["correction/effective_share"] == pytest.approx(
        (capped.mean() ** 2 / capped.square().mean()).item(), 1e-5
    )
    (found,) = rlcore.run(
        "grpo", replay | {"algorithm.old_logprobs": "sampler", "trainer.output_dir": tmp_path / "b"}
    ).metrics
    assert found["loss"] == pytest.approx(-capped.mean().item(), rel=1e-5)


def test_teacher_with_another_vocabulary_is_refused(settings, tmp_path):
    teacher = tiny_model(tmp_path / "teacher")
    (teacher / "tokenizer.json").write_text((teacher / "tokenizer.json").read_text().replace('"a":', '"aa":'))
    assert "a" not in AutoTokenizer.from_pretrained(teacher).get_vocab()
    with pytest.raises(UsageError, match=r"teacher\.path has another vocabulary"):
        rlcore.run("distill", settings | {"teacher.path": teacher})


def group(source, *episodes):
    return Group(Prompt(np.ones(1), data_source=source), [Episode([], text, score=score) for text, score in episodes])


@pytest.mark.parametrize("rewards", [[1, 0, 0, 1, 0, 0], [0.3, -2, 0.3, 5, 1, 0]])
def test_pass_at_k_is_the_mean_best_of_all_subsets(rewards):
    found = metrics_at_k([group("", *(("", Score(reward)) for reward in rewards))])
    expected = {f"pass@{k}": fmean(map(max, itertools.combinations(rewards, k))) for k in (2, 4, 6)}
    assert {name: value for name, value in found.items() if "pass" in name} == pytest.approx(expected)


def test_majority_votes_on_final_answers_by_data_source_without_failed_episodes():
    right, wrong = Score(1), Score(0)
    found = metrics_at_k(
        [
            group("a", ("So \\boxed{\\frac{1}{2}}", right), ("\\boxed{ \\frac{1}{2} }!", right), ("\\boxed{3}", wrong)),
            group("b", ("x\n#### 1,000.", wrong), ("y #### 1000", wrong), ("#### 7", right)),
            group("c", ("x", Score(1, prediction="5")), ("y", Score(1, prediction="5")), ("z", wrong)),
            group("d", ("p", right), ("q", wrong), ("q", Score(None))),
        ]
    )
    assert [found[f"{source}/majority@3"] for source in "abcd"] == [1, 0, 1, 0.5]
    assert (found["majority@3"], found["d/mean@3"], found["pass@3"]) == (0.625, 0.5, 1)


def test_evaluation_reports_each_data_source(settings):
    def first_is_right(completions, answer):
        return [answer[0] * (index == 0) for index in range(len(completions))]

    rows = [{"question": "Q", "answer": answer, "data_source": source} for answer, source in enumerate(["no", "yes"])]
    more = {"data.val_files": rows, "reward.function": first_is_right, "val.n": 4, "val.temperature": 1}
    (found,) = rlcore.evaluate("grpo", settings | more).metrics
    names = ["no/pass@4", "yes/mean@4", "yes/pass@2", "yes/pass@4", "yes/majority@4", "pass@4"]
    assert [found[f"val/{name}"] for name in names] == [0, 0.25, 0.5, 1, 0.25, 0.5]
