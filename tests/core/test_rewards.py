import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlcore import Episode, Group, Prompt, Trajectory, UsageError
from rlcore.contracts import Extent
from rlcore.rewards import scorers
from rlcore.rewards.manager import FunctionRewards

FUNCTIONS = """
import asyncio, os, time

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str == ground_truth, "index": extra_info["index"], "source": data_source}

def trl(prompts, completions, level, **columns):
    return [None if text == "skip" else len(text) * k for text, k in zip(completions, level)]

async def trl_async(completions, **columns):
    await asyncio.sleep(0)
    return [len(text) for text in completions]

def troubled(solution_str):
    if solution_str == "die":
        os._exit(3)
    time.sleep(60 * (solution_str == "hang"))
    return 1 / (solution_str != "raise")
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return tmp_path / "rewards.py"


def score(responses, answer="7", **options):
    prompt = Prompt(np.ones(1, np.int32), {"level": 2, "extra_info": {"index": 5}}, "row 1", "Q", answer=answer)
    group = Group(prompt, [Episode([Trajectory([1])], response) for response in responses])

    async def scores():
        manager = FunctionRewards(**options)
        manager.prepare([prompt], Extent(1, 1, 1))
        try:
            return await manager.score(group)
        finally:
            await manager.close()

    return asyncio.run(scores())


@pytest.mark.parametrize(
    ("name", "response", "answer", "reward"),
    [
        ("gsm8k", "So\n#### 1,250.", "a\n#### 1250", 1),
        ("gsm8k", "#### 3\nNo: #### $-4.50", "-4.5", 1),
        ("gsm8k", "It is 18", "#### 18", 0),
        ("gsm8k", "#### 180", 18, 0),
        ("gsm8k", "#### 18/5", 18, 0),
        ("gsm8k", "#### 18/5", 1, 0),
        ("gsm8k", "#### 4\n#### five", 4, 0),
        ("gsm8k", "#### 3,5", 3, 0),
        ("gsm8k", "#### 1. First we add", 1, 0),
        ("gsm8k", "#### 18 dollars", 18, 1),
        ("exact", "no number", 1e-5, 0),
        ("exact", "0.00001", 1e-5, 1),
        ("exact", "b", ["a", "b"], 1),
        ("math", r"\boxed{0.00001}", 1e-5, 1),
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "7.", "7", 0),
        ("exact", "7", 7.0, 1),
        ("math", r"So \boxed{0.5}", r"\frac{1}{2}", 1),
        ("math", r"So \boxed{0.6}", r"\frac{1}{2}", 0),
    ],
)
def test_shipped_rewards(name, response, answer, reward):
    assert scorers.SCORERS[name](response, answer) == reward


def test_math_verify_scores_outside_the_main_thread():
    with ThreadPoolExecutor() as threads:
        scores = threads.submit(score, [r"\boxed{\frac{2}{4}}", "3"], "1/2", function=scorers.math).result()
    assert [each.reward for each in scores] == [1, 0]


def test_verls_form_with_extra_fields(file):
    right, wrong = score(["7", "8"], function=str(file))
    assert (right.reward, wrong.reward) == (1, 0)
    assert right.parts == {"compute_score": 1, "compute_score/index": 5}


def test_parts_are_weighted_and_none_skips_one(file):
    scores = score(["abc", "skip"], function=[f"{file}:trl", f"{file}:trl_async"], weights=[0.5, 10])
    assert [each.reward for each in scores] == [33, 40]
    assert [each.parts for each in scores] == [{"trl": 6, "trl_async": 3}, {"trl_async": 4}]


def test_none_and_nan_fail_the_episode():
    scores = score(["a"] * 3, function=lambda completions: [1, None, math.nan])
    assert [each.reward for each in scores] == [1, None, None]


def test_hang_crash_and_error_fail_only_their_own_episode(file):
    scores = score(["hang", "die", "raise", "fine"], function=f"{file}:troubled", timeout_s=3)
    assert [each.reward for each in scores] == [None, None, None, 1]
    for each, words in zip(scores, ["reward.timeout_s", "status 3", "ZeroDivisionError"], strict=False):
        assert words in each.error


async def sleeps(solution_str):
    await asyncio.sleep(60)


@pytest.mark.parametrize("function", [sleeps, lambda solution_str: time.sleep(60)])
def test_time_limit_holds_for_objects(function):
    assert "reward.timeout_s" in score(["a"], function=function, timeout_s=0.1)[0].error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"function": "gsm"}, "Did you mean gsm8k"),
        ({"function": "exact", "answer": None}, "row 1: it has no answer"),
        ({"function": "exact", "answer": math.nan}, "row 1: it has no answer"),
        ({"function": "gsm8k", "answer": "1/2"}, "row 1: gsm8k needs a number"),
        ({"function": "exact", "weights": [1, 2]}, "one weight for each"),
        ({"function": lambda completions, solution: 0}, "requires solution"),
        ({}, "reward.function is required"),
    ],
)
def test_what_cannot_be_scored_is_refused_at_the_start(options, words):
    with pytest.raises(UsageError, match=words):
        score(["a"], **options)
