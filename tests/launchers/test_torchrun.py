import signal

import pytest
import scenarios
from runs import as_arguments, finish, lines, python, start, wait_until


def launch(recipe, settings, **options):
    return start(python("-m", "rlcore", "run", recipe, *as_arguments(settings), ranks=2), **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"loss": f"{scenarios.PARTS}:FailsOnRankOne"}, "ArithmeticError: only here"), ({"optim.rl": 1}, "Unknown key")],
)
def test_error_is_shown_once_and_ends_every_rank(tmp_path, change, words):
    status, output = finish(launch("sft", scenarios.sft(tmp_path) | change))
    assert status != 0
    assert output.count(words) == 1
    assert "loss" not in change or "rank 1 failed" in output


def test_sigterm_saves_on_all_ranks(tmp_path):
    with (tmp_path / "output.txt").open("w") as output:
        process = launch("sft", scenarios.sft(tmp_path) | {"trainer.total_steps": 10**5}, stdout=output)
    wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists() or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    finish(process)
    step = lines(tmp_path / "run/metrics.jsonl")[-1]["step"]
    assert (tmp_path / f"run/checkpoints/step_{step}/manifest.json").exists(), (tmp_path / "output.txt").read_text()
