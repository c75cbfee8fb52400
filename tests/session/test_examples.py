"""The loops in examples/loops, on a tiny model."""

import re
import runpy
from pathlib import Path

import pytest
from runs import SUPPORT, weights

import rlcore
from rlcore.testing import tiny_model

LOOPS = Path(__file__).parents[2] / "examples/loops"
REWARD = [f"reward.function={SUPPORT}/rewards.py:odd_ids", "reward.workers=0"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("examples") / "base")


@pytest.fixture
def tiny(base):
    return [f"model.path={base}", "rollout.max_new_tokens=6", "optim.lr=1e-2"]


def example(name):
    return runpy.run_path(str(LOOPS / f"{name}.py"))


def figures(capsys, label):
    return [float(found) for found in re.findall(rf"{label} ([\d.]+\d)", capsys.readouterr().out)]


def test_own_grpo_loop_ends_with_the_weights_of_rlcore_run(tiny, base, tmp_path):
    loop = example("grpo")
    overrides = [*tiny, *REWARD, "trainer.total_steps=3", "algorithm.kl_coef=0.05", "optim.lr_decay_style=cosine"]
    loop["main"](tmp_path / "own", overrides)
    settings = dict(each.split("=") for each in [*loop["SETTINGS"], *overrides])
    more = {"data.train_files": loop["ROWS"], "sampler": "sequential", "trainer.output_dir": tmp_path / "run"}
    rlcore.run("grpo", settings | more)
    assert weights(tmp_path / "own") == weights(tmp_path / "run/model") != weights(base)


def test_rl_with_an_sft_loss_learns_the_demonstrations(tiny, tmp_path, capsys):
    example("rl_with_sft")["main"](tmp_path / "out", [*tiny, *REWARD, "trainer.total_steps=6"])
    losses = figures(capsys, "supervised loss")
    assert losses[-1] < 0.9 * losses[0]


def test_rejection_sampling_raises_the_reward(tiny, tmp_path, capsys):
    example("rejection_sampling")["main"](tmp_path / "out", [*tiny, *REWARD])
    rewards = figures(capsys, "reward")
    assert rewards[-1] > rewards[0] + 0.1


def test_self_play_trains_two_different_policies(tiny, base, tmp_path, capsys):
    example("self_play")["main"](tmp_path, [*tiny, "trainer.total_steps=3"])
    first, second = figures(capsys, "(?:wins|second)")[-2:]
    assert first + second == pytest.approx(1, abs=0.011)
    assert weights(base) != weights(tmp_path / "first") != weights(tmp_path / "second") != weights(base)
