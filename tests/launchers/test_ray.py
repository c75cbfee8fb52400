import os
import signal
import socket

import psutil
import pytest
import scenarios
from runs import SUPPORT, as_arguments, finish, lines, outcome, python, run_all, start, wait_until

import rlcore
from rlcore.launchers.ray_worker import bind, device_index

pytestmark = pytest.mark.backend


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """GRPO with the native rollout, on a cluster of two nodes."""
    root = tmp_path_factory.mktemp("ray")
    settings = scenarios.grpo(root) | {"trainer.total_steps": 3, "optim.lr": 1e-2, "launcher.workers": 2}
    (root / "rows.jsonl").write_text('{"question": "The same in every row?"}\n' * 4)
    apart = {"rollout.colocate": False, "rollout.workers": 1}
    agents = SUPPORT / "slow_agents.py"
    jobs = {
        "shared": {"launcher.port_range": [23100, 23199], "trainer.profile_steps": [2], "trainer.profile_ranks": [1]},
        "again": {},
        "apart": apart | {"algorithm.kl_coef": 0.1, "reference.colocate": False, "reference.workers": 1},
        "too many fails": {"launcher.workers": 8, "launcher.wait_s": 1},
        "loss fails": {"loss": f"{scenarios.PARTS}:FailsOnRankOne"},
        "stale": apart
        | {"algorithm.max_staleness": 2, "agent": f"{agents}:Waits", "trainer.total_steps": 6}
        | {"loss": f"{agents}:KillsItsWorker", "loss.after": root / "stale/checkpoints/step_1"}
        | {"trainer.save_freq": 1, "trainer.max_restarts": 1},
        "stall fails": {"loss": f"{agents}:HangsOnRankOne", "trainer.stall_timeout_s": 20},
    }
    jobs = [("grpo", settings | more | {"trainer.output_dir": root / name}) for name, more in jobs.items()]
    (root / "output.txt").write_text(run_all(root, jobs, script="two_nodes.py"))
    return root


@pytest.mark.parametrize("placement", ["shared", "apart"])
def test_every_replica_samples_from_the_trained_weights(runs, placement):
    metrics = lines(runs / placement / "metrics.jsonl")
    assert len(metrics) == 3
    assert all(line["grad_norm"] > 0 and line["logprob_gap/max"] < 1e-4 for line in metrics)
    assert placement == "shared" or metrics[0]["kl"] < 1e-9 < 1e-4 < metrics[2]["kl"]


def test_replicas_give_different_samples_and_the_same_on_a_rerun(runs):
    responses = [line["response"] for line in lines(runs / "shared/samples/train_1.jsonl")]
    assert responses[:3] != responses[3:6]
    assert outcome(runs / "shared") == outcome(runs / "again")


def test_only_the_chosen_step_and_rank_are_traced(runs):
    assert [file.name for file in (runs / "shared/traces").iterdir()] == ["step_2_policy_1.json"]


def test_request_beyond_the_cluster_fails_with_both_numbers(runs):
    assert "8 workers need 8 CPU, but the cluster has 4 CPU" in (runs / "too many fails/error.txt").read_text()


def test_run_restarts_itself_when_a_worker_is_killed_and_trains_each_prompt_once(runs):
    assert (runs / "stale/killed").exists()
    assert (runs / "output.txt").read_text().count("going back to the last checkpoint") == 1
    assert [line["step"] for line in lines(runs / "stale/metrics.jsonl")] == list(range(1, 7))
    ledger = lines(runs / "stale/ledger.jsonl")
    assert [(line["id"], line["outcome"]) for line in ledger] == [(number, "trained") for number in range(18)]


def test_stall_shows_every_workers_stack(runs):
    assert "Nothing has progressed" in (runs / "stall fails/error.txt").read_text()
    stacks = {part[0]: part for part in (runs / "output.txt").read_text().split("Rank ")[1:] if "x thread" in part}
    assert "time.sleep(600)" in stacks["1"]
    assert "forward_backward" in stacks["0"]


def test_workers_exception_comes_once_with_its_rank_and_traceback(runs):
    message = (runs / "loss fails/error.txt").read_text()
    assert message.startswith("rank 1 of the policy failed")
    assert 'parts.py", line' in message
    assert message.endswith("ArithmeticError: only here")
    assert "only here" not in (runs / "output.txt").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_private_cluster_is_on_loopback_and_ends_with_the_driver(tmp_path, number):
    ray = {"launcher": "ray", "launcher.workers": 2, "launcher.cpus_per_worker": 0.5, "trainer.total_steps": 10**4}
    settings = scenarios.grpo(tmp_path) | ray | {"reward.workers": 1}
    with (tmp_path / "output.txt").open("w") as output:
        driver = start(python("-m", "rlcore", "run", "grpo", *as_arguments(settings)), stdout=output)
    try:
        wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists() or driver.poll() is not None)
        assert driver.poll() is None, (tmp_path / "output.txt").read_text()
        started = psutil.Process(driver.pid).children(recursive=True)
        sockets = [each for process in [*started, psutil.Process(driver.pid)] for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {
            "127.0.0.1",
            "::ffff:127.0.0.1",
            "::1",
        }
        (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)  # a terminal signals the whole group
        status, _ = finish(driver, 120)
    finally:
        driver.kill()
    assert len(started) > 4
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in started), 30)
    if number == signal.SIGINT:
        assert status == 1
        assert list(tmp_path.glob("run/checkpoints/step_*/manifest.json")), (tmp_path / "output.txt").read_text()


def test_port_is_bound_inside_the_range_or_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with bind("127.0.0.1", (port, port + 50)) as listener:
            assert port < listener.getsockname()[1] <= port + 50
        with pytest.raises(rlcore.UsageError, match="port_range"):
            bind("127.0.0.1", (port, port))


@pytest.mark.parametrize(("visible", "index"), [("4,5,6,7", 1), ("5", 0), (None, 5)])
def test_device_is_found_by_its_place_among_the_visible(visible, index):
    assert device_index(visible, ["5"]) == index
