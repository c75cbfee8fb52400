"""Finished steps survive errors, signals and full disks, and a resumed run notices what has changed under it."""

import asyncio
import errno
import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import scenarios
from runs import as_arguments, lines, outcome, weights

import rlcore
from rlcore.builtin.agents import SingleTurn
from rlcore.builtin.losses import CrossEntropy
from rlcore.cli import main
from rlcore.testing import tiny_model
from rlcore.weights.storage import Folder
from rlcore_fsdp.native.rollout import NativeRollout


def steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/*/manifest.json"))


def acting_at(call, action):
    """A loss that does something on that call of it."""
    calls = []

    @dataclass
    class Acts(CrossEntropy):
        def __call__(self, tokens):
            calls.append(None)
            if len(calls) == call:
                action()
            return super().__call__(tokens)

    return {"loss": Acts}


@pytest.fixture
def sft(tmp_path):
    return scenarios.sft(tmp_path)


@pytest.fixture
def grpo(tmp_path):
    return scenarios.grpo(tmp_path)


def test_error_saves_the_last_finished_step(sft, tmp_path):
    rlcore.run("sft", sft | {"trainer.output_dir": tmp_path / "whole"})
    with pytest.raises(ZeroDivisionError):
        rlcore.run("sft", sft | acting_at(4, lambda: 1 / 0))
    assert steps(tmp_path / "run") == [3]
    rlcore.run("sft", sft)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_error_between_a_steps_updates_saves_nothing(sft, tmp_path):
    with pytest.raises(ZeroDivisionError):
        rlcore.run("sft", sft | acting_at(4, lambda: 1 / 0) | {"algorithm.epochs": 2})
    assert steps(tmp_path / "run") == []


def test_step_whose_weight_sync_fails_is_saved(grpo, tmp_path):
    @dataclass
    class Fails(NativeRollout):
        async def update_weights(self, buckets, version):
            await super().update_weights(buckets, version) if version != 2 else 1 / 0

    rlcore.run("grpo", grpo | {"trainer.output_dir": tmp_path / "whole"})
    with pytest.raises(ZeroDivisionError):
        rlcore.run("grpo", grpo | {"rollout": Fails})
    assert steps(tmp_path / "run") == [2]
    rlcore.run("grpo", grpo)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_checkpoint_that_is_saved_by_time_gives_way_to_the_next(sft, tmp_path):
    sft |= {"trainer.save_every_minutes": 1e-9, "trainer.total_steps": 7}
    rlcore.run("sft", sft | {"trainer.save_freq": 3, "trainer.stop_after_step": 5})
    assert steps(tmp_path / "run") == [3, 5]
    seen = []
    watching = acting_at(7, lambda: seen.extend((tmp_path / "other").glob("checkpoints/step_*")))
    rlcore.run("sft", sft | watching | {"trainer.output_dir": tmp_path / "other"})
    assert "step_6" in [path.name for path in seen] and steps(tmp_path / "other") == []


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_signal_of_a_scheduler_or_a_closed_terminal_saves(sft, tmp_path, name):
    number = getattr(signal, name)
    previous = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(rlcore.RunError, match=f"{name} stopped the run after step 2"):
            rlcore.run("sft", sft | acting_at(2, lambda: os.kill(os.getpid(), number)))
        assert steps(tmp_path / "run") == [2]
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        assert rlcore.run("sft", sft | acting_at(1, lambda: os.kill(os.getpid(), number))).model_path
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("staleness", [0, 1])
def test_signal_does_not_wait_for_validation(grpo, tmp_path, staleness):
    @dataclass
    class Hangs(SingleTurn):
        async def __call__(self, prompt, policy):
            if prompt.answer == "val":
                os.kill(os.getpid(), signal.SIGTERM)
                await asyncio.Event().wait()
            return await super().__call__(prompt, policy)

    grpo |= {"agent": Hangs, "data.val_files": [{"question": "?", "answer": "val"}], "trainer.test_freq": 2}
    with pytest.raises(rlcore.RunError, match="SIGTERM stopped the run"):
        rlcore.run("grpo", grpo | {"trainer.val_before_train": False, "algorithm.max_staleness": staleness})
    (step,) = steps(tmp_path / "run")
    recorded = lines(tmp_path / f"run/checkpoints/step_{step}/metrics.jsonl")
    assert step >= 2 and [line["step"] for line in recorded] == list(range(1, step + 1))


def test_job_that_is_started_again_names_the_unfinished_run_and_a_requeued_one_goes_on(
    sft, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    del sft["trainer.output_dir"]
    failing = acting_at(3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rlcore.run("sft", sft | failing)
    (first,) = Path("runs").iterdir()
    again = rlcore.run("sft", sft | failing | {"trainer.output_dir": "runs/another job"})
    assert f"is saved at step 2 of 4. To go on from there, set trainer.output_dir={first}" in caplog.text
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    requeued = rlcore.run("sft", sft | failing)
    assert requeued.output_dir == first and weights(requeued.model_path) == weights(again.model_path)


def test_disk_without_room_for_the_last_checkpoint_is_refused_alike_by_check_and_run(
    sft, tmp_path, monkeypatch, capsys
):
    free = 2 * (tmp_path / "base/model.safetensors").stat().st_size
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    errors = []
    for command in ("check", "run"):
        assert main([command, "sft", *as_arguments(sft | {"trainer.save_freq": 500})]) == 2
        errors.append(capsys.readouterr().err)
    assert errors[0] == errors[1] and "would fill up" in errors[0] and not (tmp_path / "run").exists()
    assert rlcore.run("sft", sft | {"trainer.save_every_minutes": 1e-9}).model_path


def test_model_is_written_before_the_last_checkpoint(sft, tmp_path, monkeypatch):
    write = Folder.write

    def full(self, name, *arguments):
        if "step_4" in str(self):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, name, *arguments)

    monkeypatch.setattr(Folder, "write", full)
    with pytest.raises(rlcore.RunError, match="step_4 could not be saved"):
        rlcore.run("sft", sft | {"trainer.save_freq": 2})
    assert weights(tmp_path / "run/model") and steps(tmp_path / "run") == [2]


def test_what_changes_in_place_before_a_resume_is_refused_or_listed(grpo, tmp_path, caplog):
    (code := tmp_path / "score.py").write_text("def compute_score(solution_str):\n    return len(solution_str)\n")
    grpo |= {"reward.function": str(code)}
    rlcore.run("grpo", grpo | {"trainer.stop_after_step": 2})

    original = (rows := tmp_path / "rows.jsonl").read_text()
    rows.write_text("\n".join(json.dumps(row | {"answer": 0}) for row in lines(rows)))
    with pytest.raises(rlcore.UsageError, match="other answers in the training rows"):
        rlcore.run("grpo", grpo)
    rows.write_text(original)

    tiny_model(tmp_path / "base", seed=1)
    with pytest.raises(rlcore.UsageError, match=r"other weights at model\.path"):
        rlcore.run("grpo", grpo)
    tiny_model(tmp_path / "base")

    code.write_text(code.read_text().replace("len(", "-len("))
    rlcore.run("grpo", grpo)
    assert "the code of the reward compute_score" in caplog.text


@pytest.mark.parametrize(("staleness", "last_step"), [(1, 4), (0, 20)])
def test_sampler_whose_weights_stop_changing_in_bf16_stops_the_run(settings, tmp_path, staleness, last_step):
    @dataclass
    class GoesDeaf(NativeRollout):
        supports = NativeRollout.supports - {"embedded"}

        async def start(self, setup):
            await super().start(type(setup)(**vars(setup) | {"engine": None, "sleeps": False}))

        async def update_weights(self, buckets, version):
            if version < 2:
                await super().update_weights(buckets, version)
            self._version = version

    settings |= {"model.dtype": "bfloat16", "algorithm.max_staleness": staleness, "optim.lr": 1e-5}
    with pytest.raises(rlcore.RunError, match="After a weight sync"):
        rlcore.run("grpo", settings | {"rollout": GoesDeaf, "trainer.total_steps": 50})
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["step"] <= last_step
