import json

import numpy as np
import pytest
from verl.utils.reward_score import default_compute_score

from rlcore import Prompt, UsageError
from rlcore.contracts import Extent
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


def test_unknown_source_is_named_before_a_model_loads():
    with pytest.raises(UsageError, match="row 3: its data_source mine is none of openai/gsm8k"):
        BySource().prepare([Prompt(np.zeros(1), origin="row 3", answer="1", data_source="mine")], Extent(1, 1, 1))
