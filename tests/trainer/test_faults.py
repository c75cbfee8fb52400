"""Whatever happens, each drawn prompt ends once."""

import asyncio
import multiprocessing
import random
import time
from collections import Counter
from dataclasses import dataclass

import pytest
import scenarios
from runs import SUPPORT, as_arguments, finish, lines, python, start, wait_until
from slow_agents import Hangs, Waits

import rlcore
from rlcore.builtin.agents import SingleTurn
from rlcore.data.episode_files import read_episodes
from rlcore.errors import ReplicaFailed
from rlcore_fsdp.native.rollout import NativeRollout

AGENTS = SUPPORT / "slow_agents.py"


def outcomes(folder):
    """By id, after a check that none is missing or there twice."""
    ledger = sorted(lines(folder / "ledger.jsonl"), key=lambda line: line["id"])
    assert [line["id"] for line in ledger] == list(range(len(ledger)))
    return ledger


@pytest.mark.parametrize("staleness_after", [3, 0])
def test_twelve_prompts_with_six_fetched_ahead_are_each_trained_once(settings, staleness_after):
    played, ended = [], []

    @dataclass
    class Counting(SingleTurn):
        async def __call__(self, prompt, policy):
            played.append(row := prompt.row["answer"])
            await asyncio.sleep(60 if row in (4, 7) and len(played) <= 32 else 0)
            while row < 2 and len(ended) < 16:  # those of rows 2, 3, 5 and 6
                await asyncio.sleep(0.05)
            ended.append(episode := await super().__call__(prompt, policy))
            return episode

    settings |= {"data.train_files": [{"question": f"Number {row}?", "answer": row} for row in range(12)]}
    settings |= {"data.train_batch_size": 2, "trainer.total_steps": None, "sampler": "sequential", "agent": Counting}
    settings |= {"trainer.save_episodes": True}
    rlcore.run("grpo", settings | {"algorithm.max_staleness": 3, "trainer.stop_after_step": 1})
    assert sorted(set(played)) == list(range(8))
    folder = rlcore.run("grpo", settings | {"algorithm.max_staleness": staleness_after}).output_dir
    # Finished groups come from the checkpoint, unless they are now too stale.
    assert sorted(set(played[32:])) == ([4, 7, *range(8, 12)] if staleness_after else list(range(2, 12)))
    trained = [g for step in range(1, 7) for g in read_episodes(folder / f"episodes/step_{step}.parquet", step)]
    assert [(group.prompt.answer, len(group.episodes)) for group in trained] == [(row, 4) for row in range(12)]
    assert [line["outcome"] for line in outcomes(folder)] == ["trained"] * 12


@pytest.mark.parametrize("staleness", [0, 2])
def test_agent_that_always_raises_ends_the_run_with_its_error(settings, staleness):
    with pytest.raises(KeyError, match="the agent's own mistake"):
        rlcore.run("grpo", settings | {"agent": Waits(0, raises=1), "algorithm.max_staleness": staleness})


def test_episode_whose_agent_raised_is_left_out_even_by_a_reward_of_whole_batches(settings, caplog):
    settings |= {"agent": Waits(0, raises=0.2, raises_on="row 2"), "reward": "batch", "sampler": "sequential"}
    result = rlcore.run("grpo", settings)
    samples = lines(result.output_dir / "samples/train_1.jsonl")
    lost = [line for line in samples if line["reward"] is None]
    assert 4 < len(lost) == result.metrics[0]["reward/failed"] < 12
    assert all("own mistake" in line["error"] for line in lost)
    assert [line["outcome"] for line in outcomes(result.output_dir)][:3] == ["trained", "failed", "trained"]


def test_rollouts_error_ends_the_run_though_the_agent_swallows_it(settings):
    @dataclass
    class Broken(NativeRollout):
        async def generate(self, request):
            raise MemoryError("no room")

    @dataclass
    class Forgiving:
        async def __call__(self, prompt, policy):
            await asyncio.gather(policy.generate(t := rlcore.Trajectory(prompt.token_ids)), return_exceptions=True)
            return rlcore.Episode([t])

    with pytest.raises(MemoryError, match="no room"):
        rlcore.run("grpo", settings | {"rollout": Broken, "agent": Forgiving})


def test_replica_that_fails_during_training_and_validation_is_restarted(settings):
    requests = Counter()

    @dataclass
    class Fragile(NativeRollout):
        async def generate(self, request):
            requests[kind := request.sampling.temperature] += 1
            if (kind, requests[kind]) in ((1, 100), (1, 150), (0, 2)):
                raise ReplicaFailed("A test says so.")
            return await super().generate(request)

    settings |= {"rollout": Fragile, "agent": Waits(), "algorithm.max_staleness": 1, "trainer.total_steps": 5}
    settings |= {
        "data.val_files": settings["data.train_files"],
        "trainer.test_freq": 1,
        "trainer.val_before_train": False,
    }
    result = rlcore.run("grpo", settings)
    assert 1 < sum(line.get("rollout/restarts", 0) for line in result.metrics) <= 3
    assert [(line["val/count"], line["reward/failed"]) for line in result.metrics] == [(10, 0)] * 5
    assert len(outcomes(result.output_dir)) == 15


def test_sigkill_with_work_in_flight_loses_and_repeats_no_prompt(tmp_path):
    processes, draw, folder = multiprocessing.get_context("forkserver"), random.Random(0), tmp_path / "run"
    processes.set_forkserver_preload(
        ["rlcore.trainer.run", "rlcore_fsdp.native.rollout", "torch.distributed.checkpoint"]
    )
    settings = scenarios.grpo(tmp_path) | {
        "agent": f"{AGENTS}:Waits",
        "agent.raises_on": "line 3",
        "trainer.logger": [],
    }
    settings |= {"algorithm.max_staleness": 2, "algorithm.filter_groups": "reward", "algorithm.max_refills": 2}
    settings |= {"trainer.total_steps": 14, "trainer.save_freq": 2, "trainer.max_ckpt_to_keep": 1}
    kills = 0
    while not (folder / "model").exists():
        (process := processes.Process(target=rlcore.run, args=("grpo", settings))).start()
        if kills < 4:
            target = folder / f"samples/train_{3 * (kills := kills + 1)}.jsonl"
            wait_until(lambda: target.exists() or not process.is_alive())  # noqa: B023
            time.sleep(draw.uniform(0, 0.1))
            process.kill()
        process.join()
        assert process.exitcode in (0, -9)
    ledger = outcomes(folder)
    assert kills == 4
    assert {line["outcome"] for line in ledger} == {"trained", "filtered", "failed"}
    assert Counter(line["step"] for line in ledger if line["outcome"] == "trained") == dict.fromkeys(range(1, 15), 3)
    for epoch in range(len(ledger) // 7):
        assert len({line["origin"] for line in ledger[7 * epoch : 7 * epoch + 7]}) == 7
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == list(range(1, 15))


def test_stalled_run_shows_what_it_waits_for_and_fails(settings, caplog):
    with pytest.raises(rlcore.RunError, match=r"Nothing has progressed for trainer.stall_timeout_s=4"):
        rlcore.run("grpo", settings | {"agent": Hangs, "trainer.stall_timeout_s": 4})
    assert "12 x task" in caplog.text
    assert "in waits_for_a_tool" in caplog.text


def test_run_whose_event_loop_is_blocked_ends_too(tmp_path):
    settings = scenarios.grpo(tmp_path) | {
        "agent": f"{AGENTS}:Hangs",
        "agent.blocks": True,
        "trainer.stall_timeout_s": 4,
    }
    program = "import sys, rlcore.cli, rlcore.runtime.watchdog as w; w._SHUTDOWN_S = 1; rlcore.cli.main(sys.argv[1:])"
    status, output = finish(start(python("-c", program, "run", "grpo", *as_arguments(settings))))
    assert status == 1
    assert "in waits_for_a_tool" in output
    assert "error: Nothing has progressed" in output


def test_groups_from_a_checkpoint_get_the_reward_of_the_resumed_run(settings):
    settings |= {"algorithm.max_staleness": 2, "trainer.total_steps": 4}
    rlcore.run("grpo", settings | {"reward.function": lambda solution_str: 1, "trainer.stop_after_step": 1})
    result = rlcore.run("grpo", settings | {"reward.function": lambda solution_str: 7})
    assert [line["reward/mean"] for line in result.metrics] == [1, 7, 7, 7]


def test_bad_row_alone_in_a_short_batch_does_not_end_the_run(settings):
    settings |= {"agent": Waits(0, raises_on="row 10"), "sampler": "sequential", "trainer.total_steps": None}
    assert [line["outcome"] for line in outcomes(rlcore.run("grpo", settings).output_dir)][-2:] == ["trained", "failed"]


def test_run_is_saved_before_a_batch_of_agents_errors_ends_it(settings, tmp_path):
    @dataclass
    class Outage(SingleTurn):
        async def __call__(self, prompt, policy):
            if prompt.answer > 3:
                raise asyncio.CancelledError if prompt.answer == 6 else ConnectionError("the tool's server is down")
            return await super().__call__(prompt, policy)

    with pytest.raises(ConnectionError):
        rlcore.run("grpo", settings | {"agent": Outage, "sampler": "sequential"})
    assert (tmp_path / "run/checkpoints/step_1/manifest.json").exists()
