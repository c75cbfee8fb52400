import asyncio
import json

import numpy as np
import pytest
from verl.utils.reward_score import default_compute_score

from rlcore import Episode, Group, Prompt, UsageError
from rlcore.contracts import Extent
from rlcore.episodes import Reply
from rlcore_algos.rewards.by_source import BySource, compute_score

ADDS = json.dumps({"inputs": ["1 2\n", "5 5\n", "0 0\n", "2 2\n"], "outputs": ["3\n", "10\n", "0\n", "4\n"]})
DOUBLES = {"fn_name": "double", "inputs": [[1], [4]], "outputs": [2, 8]}


@pytest.mark.parametrize(
    ("source", "answer", "responses"),
    [
        ("openai/gsm8k", "1200", ["#### 1,200", "#### 12", "1200"]),
        ("lighteval/MATH", "\\frac{1}{2}", ["So \\boxed{\\frac{1}{2}}.", "\\boxed{\\frac12} no, \\boxed{3}", "1/2"]),
        ("math_dapo", "17", ["Answer: 17", "Answer: $17$", "Answer: 17\nAnswer: 3", "17"]),
        ("aime2024", "17", ["Answer: 17", "Answer: 170", "\\boxed{17}", "Answer: \\boxed{17}", "\\boxed{7}"]),
        ("searchR1_nq", {"target": ["The Moon"]}, ["<answer> moon! </answer>", "<answer>Sun</answer>", "Moon"]),
        ("searchR1_nq", {"target": ["Moon"]}, ["<answer>x</answer>" * 10 + "<answer>Moon</answer>"]),
    ],
)
def test_scores_are_verls(source, answer, responses):
    for response in responses:
        expected = default_compute_score(source, response, answer)
        assert compute_score(source, response, answer)["score"] == (
            expected["score"] if isinstance(expected, dict) else expected
        )


@pytest.mark.parametrize(
    ("source", "answer", "response", "score"),
    [
        ("hiyouga/geometry3k", "48", "<think>So</think> \\boxed{48}", 1),
        ("hiyouga/geometry3k", "48", "\\boxed{48}", 0.9),
        ("numina_olympiads", "0.5", "It is $\\frac{1}{2}$", 1),
        ("apps", ADDS, "```python\nprint(sum(map(int, input().split())))\n```", 1),
        ("apps", ADDS, "```python\na, b = map(int, input().split())\nprint(a * b)\n```", 0.5),
        ("taco", DOUBLES, "class Solution:\n    def double(self, x):\n        print('noise')\n        return 2 * x", 1),
        ("taco", DOUBLES, "def double(x): raise ValueError", 0),
    ],
)
def test_scores_for_which_verl_needs_other_packages(source, answer, response, score):
    assert compute_score(source, response, answer)["score"] == pytest.approx(score)


def test_only_the_answer_is_judged():
    cases = [
        ("openai/gsm8k", "7", "#### 7", "#### 5"),
        ("lighteval/MATH", "7", "\\boxed{7}", "It is 5"),
        ("aime2024", "7", "Answer: 7", "\\boxed{5}"),
        ("numina_olympiads", "7", "\\boxed{7}", "\\boxed{5}"),
        ("hiyouga/geometry3k", "7", "\\boxed{7}", "It is 5"),
        ("searchR1_nq", {"target": ["Moon"]}, "<answer>Moon</answer>", "Sun"),
        ("taco", DOUBLES, "```python\ndef double(x): return 2 * x\n```", "I give up."),
    ]
    for source, answer, right, wrong in cases:
        responses = [f"<think>{wrong}</think> {right}", f"<think>{right}</think> {wrong}", f"<think>{right}"]
        assert [compute_score(source, each, answer)["acc"] for each in responses] == [1, 0, 0], source


def score(source, answer, replies, before=None, **options):
    prompt = Prompt(np.zeros(1), answer=answer, data_source=source)
    manager = BySource(**options)
    manager.prepare([prompt], Extent(1, 1, 1))
    if before:
        before()

    async def scores():
        try:
            return await manager.score(Group(prompt, [Episode([], text, reply=Reply(own)) for text, own in replies]))
        finally:
            await manager.close()

    return asyncio.run(scores())


def test_form_and_a_users_function_are_judged_by_the_whole_response():
    replies = [("<think>So</think> \\boxed{48}", " \\boxed{48}"), ("Perhaps \\boxed{48}", "")]
    assert [each.reward for each in score("hiyouga/geometry3k", "48", replies, workers=0)] == [1, 0]
    own = score("mine", "48", replies, function=lambda solution_str: len(solution_str))
    assert [each.reward for each in own] == [len(text) for text, _ in replies]


def test_sandbox_that_stops_working_is_an_outage(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No space left for a namespace; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    (found,) = score("apps", ADDS, [("print(3)", "print(3)")], lambda: monkeypatch.setenv("PATH", str(tmp_path)))
    assert (found.reward, found.is_outage) == (None, True)
    assert "No space left for a namespace" in found.error


def test_unknown_source_is_named_before_a_model_loads():
    with pytest.raises(UsageError, match="row 3: its data_source mine is none of openai/gsm8k"):
        BySource().prepare([Prompt(np.zeros(1), origin="row 3", answer="1", data_source="mine")], Extent(1, 1, 1))
