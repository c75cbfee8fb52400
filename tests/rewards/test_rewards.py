import asyncio
import math
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlcore import Episode, Group, Prompt, Trajectory, UsageError
from rlcore.contracts import Extent
from rlcore.episodes import Reply
from rlcore.registry.targets import forget_user_code
from rlcore.rewards import scorers
from rlcore.rewards.manager import FunctionRewards
from rlcore.runtime.signals import StopRequest

FUNCTIONS = """
import asyncio, os, time
from rlcore.errors import Outage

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
    if solution_str == "down":
        raise Outage("The grader is down.")
    time.sleep(60 * (solution_str == "hang"))
    return 1 / (solution_str != "raise")
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return tmp_path / "rewards.py"


def group_of(responses, answer="7"):
    prompt = Prompt(np.ones(1, np.int32), {"level": 2, "extra_info": {"index": 5}}, "row 1", "Q", answer=answer)
    episodes = [each if isinstance(each, Episode) else Episode([Trajectory([1])], each) for each in responses]
    return Group(prompt, episodes)


def prepared(answer="7", **options):
    manager = FunctionRewards(**options)
    manager.prepare([group_of([], answer).prompt], Extent(1, 1, 1))
    return manager


def score_with(manager, responses, answer="7"):
    async def scores():
        try:
            return await manager.score(group_of(responses, answer))
        finally:
            await manager.close()

    return asyncio.run(scores())


def score(responses, answer="7", **options):
    return score_with(prepared(answer, **options), responses, answer)


def test_shipped_rewards_judge_the_answer_that_the_run_split_off():
    def episode(response, answer):
        return Episode([Trajectory([1])], response, reply=Reply(answer))

    def whole(solution_str):
        return len(solution_str)

    quoting = "#### 7\nI closed the </think> tag."
    episodes = [episode("Maybe #### 7", ""), episode(f"Hm.</think>{quoting}", quoting)]
    scores = score(episodes, function=["gsm8k", whole])
    assert [each.parts for each in scores] == [{"gsm8k": i, "whole": len(episodes[i].response)} for i in (0, 1)]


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
    scores = score(["hang", "die", "raise", "down", "fine"], function=f"{file}:troubled", timeout_s=2)
    assert [each.reward for each in scores] == [None, None, None, None, 1]
    for each, words in zip(scores, ["reward.timeout_s", "status 3", "ZeroDivisionError", "is down"], strict=False):
        assert words in each.error
    assert [each.is_outage for each in scores] == [False, False, False, True, False]


async def blocks(solution_str):
    async def child():
        time.sleep(60)

    await asyncio.sleep(0.01)
    if solution_str == "await":
        await asyncio.sleep(60)
    if solution_str == "sleep":
        try:
            time.sleep(60)
        except BaseException:
            return 1
    if solution_str == "regex":  # which holds the GIL
        re.fullmatch("(a+)+b", "a" * 60)
    if solution_str == "children":
        await asyncio.gather(child(), child())
    while solution_str == "pieces":
        time.sleep(0.01)
        await asyncio.sleep(0)
    if solution_str == "exit":
        sys.exit(2)
    await asyncio.sleep(0.01)
    return 1


def test_async_reward_that_blocks_runs_out_of_time_and_those_behind_it_do_not():
    hows = ["fine", "sleep", "regex", "children", "pieces", "await", "exit", "fine"]
    scores = score(hows, function=blocks, timeout_s=0.4)
    assert [each.reward for each in scores] == [1, *[None] * 6, 1]
    assert all("reward.timeout_s" in each.error for each in scores[1:6])
    assert "SystemExit" in scores[6].error
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_slow_calls_are_each_charged_only_their_own_time():
    async def slow(solution_str):
        await asyncio.sleep(0)
        time.sleep(0.15)
        await asyncio.sleep(0.01)
        return 1

    assert [each.reward for each in score("abcdefgh", function=slow, timeout_s=0.8)] == [1] * 8


def test_async_reward_that_blocks_is_out_of_time_outside_the_main_thread_too():
    async def slow(solution_str):
        await asyncio.sleep(0.01)
        time.sleep(0.6 * (solution_str == "slow"))
        await asyncio.sleep(0.01)
        return 1

    with ThreadPoolExecutor() as threads:
        scores = threads.submit(score, ["slow", "fine"], function=slow, timeout_s=0.3).result()
    assert [each.reward for each in scores] == [None, 1]


def test_signal_for_the_run_arrives_after_a_reward_has_blocked_for_long(monkeypatch):
    monkeypatch.setattr("rlcore.runtime.time_limits._TICK_S", 0.0005)
    received = []

    async def slow(solution_str):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, received.append, "stop")
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGUSR2)
        await asyncio.sleep(0.05)
        return 1

    assert score(["a"], function=slow)[0].reward == 1
    assert received == ["stop"]


@pytest.mark.parametrize("timeout_s", [60, None])
def test_stop_does_not_wait_for_the_calls_that_have_not_begun(timeout_s):
    calls = []

    def slow(solution_str):
        calls.append(solution_str)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.06)
        return 1

    async def stopped():
        manager = prepared(function=slow, timeout_s=timeout_s)
        with StopRequest() as stop:
            return await stop.unless_requested(manager.score(group_of("abcdefgh")))

    assert asyncio.run(stopped()) is None
    assert len(calls) <= 2


def test_functions_get_copies_of_rows_and_episodes_but_keep_their_kwargs():
    def verl(ground_truth, extra_info, episode, seen):
        seen.append((ground_truth.pop(), extra_info["tests"].pop()))
        episode.trajectories[0].token_ids[0] = 9
        return 1

    def trl(prompts, completions, extra_info, **columns):
        for prompt, completion, info in zip(prompts, completions, extra_info, strict=True):
            prompt += completion
            completion[0]["content"] = info.pop("tests")
        return [len(prompt) for prompt in prompts]

    def turn(role):
        return [{"role": role, "content": "Hi"}]

    row = {"extra_info": {"tests": [1], "client": threading.Lock()}}
    episodes = [Episode([Trajectory([1])], completion=turn("assistant")) for _ in range(2)]
    group = Group(Prompt(np.ones(1, np.int32), row, content=turn("user"), answer=["7"]), episodes)
    seen = []
    scores = asyncio.run(prepared(function=[verl, trl], kwargs={"seen": seen}).score(group))

    assert [each.parts for each in scores] == [{"verl": 1, "trl": 2}] * 2
    assert seen == [("7", 1)] * 2
    assert (group.prompt.content, group.prompt.answer, row["extra_info"]["tests"]) == (turn("user"), ["7"], [1])
    assert (episodes[0].completion, episodes[0].trajectories[0].token_ids[0]) == (turn("assistant"), 1)


def test_time_limit_holds_for_objects():
    assert "reward.timeout_s" in score(["a"], function=lambda solution_str: time.sleep(60), timeout_s=0.1)[0].error


PROJECT = {
    "edited_reward.py": """
import os
from edited_helper import HUNDREDS

def compute_score(solution_str):
    from edited_package import tens
    if solution_str == "die":
        os._exit(3)
    return HUNDREDS + tens.TENS + 1
""",
    "edited_helper.py": "HUNDREDS = 100",
    "edited_package/__init__.py": "",
    "edited_package/tens.py": "from .value import TENS",
    "edited_package/value.py": "TENS = 10",
}


def write_project(folder):
    (folder / "edited_package").mkdir(parents=True)
    for name, text in PROJECT.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("as_module", [False, True])
def test_worker_that_starts_after_an_edit_runs_the_code_of_the_launch(tmp_path, monkeypatch, as_module):
    write_project(tmp_path)
    if as_module:
        monkeypatch.syspath_prepend(tmp_path)
    spec = "edited_reward:compute_score" if as_module else str(tmp_path / "edited_reward.py")
    try:
        manager = prepared(function=spec, workers=1)
        (tmp_path / "edited_reward.py").write_text("def compute_score(:")
        (tmp_path / "edited_helper.py").unlink()
        (tmp_path / "edited_package/value.py").write_text("TENS = 200")
        assert [each.reward for each in score_with(manager, ["a", "die", "b"])] == [111, None, 111]
    finally:
        forget_user_code()
        for name in ("edited_reward", "edited_helper"):
            sys.modules.pop(name, None)


def test_code_digest_follows_the_source_and_not_its_place(tmp_path):
    def launch(folder):
        manager = prepared(function=["exact", str(folder / "edited_reward.py")])
        forget_user_code()
        return manager

    first = launch(write_project(tmp_path / "a"))
    before = first.code_digest()
    assert list(before) == ["compute_score"]
    assert launch(write_project(tmp_path / "b")).code_digest() == before
    (tmp_path / "a/edited_package/value.py").write_text("TENS = 20")
    assert launch(tmp_path / "a").code_digest() != before == first.code_digest()
    typed = [eval(f"lambda solution_str: {n}", {"__name__": "__main__"}) for n in (1, 1, 2)]
    one, same, two = (prepared(function=each).code_digest() for each in typed)
    assert one == same != two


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
