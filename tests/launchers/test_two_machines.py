"""A torchrun job on two machines whose names resolve to loopback, and whose link is cut."""

import json
import sys
import time
from contextlib import suppress

import psutil
import pytest
import scenarios
from runs import as_arguments, finish, lines, start, wait_until
from two_machines import ADDRESSES, two_machines

import rlcore

LINK_TIMEOUT_S = 6


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts the same run on both machines, and ends whatever is left of it after the test."""
    monkeypatch.setenv("RLCORE_LINK_TIMEOUT_S", str(LINK_TIMEOUT_S))
    agents = []

    def launch(machines, settings):
        for machine in machines:
            with (tmp_path / f"output_{machine.index}.txt").open("w") as output:
                command = machine.torchrun("-m", "rlcore", "run", "sft", *as_arguments(settings))
                agents.append(start(command, stdout=output))
        return agents[-2:]

    yield launch
    for agent in agents:
        if agent.poll() is None:
            with suppress(psutil.Error):
                for each in [*psutil.Process(agent.pid).children(recursive=True), agent]:
                    each.kill()


def test_run_saves_outlasts_a_busy_rank_fails_clearly_on_a_cut_link_and_resumes(tmp_path, launch):
    settings = scenarios.sft(tmp_path) | {"trainer.total_steps": 10**5, "trainer.save_freq": 3}
    run = tmp_path / "run"

    def outputs():
        return [(tmp_path / f"output_{index}.txt").read_text() for index in range(2)]

    def saved():
        return max((int(file.parent.name[5:]) for file in run.glob("checkpoints/step_*/manifest.json")), default=0)

    def wait_for_a_save(after):
        wait_until(lambda: saved() > after or any(agent.poll() is not None for agent in agents))
        assert saved() > after, "\n".join(outputs())

    with two_machines(tmp_path) as machines:
        agents = launch(machines, settings)
        wait_for_a_save(0)

        (rank_one,) = psutil.Process(agents[1].pid).children()
        rank_one.suspend()  # No rank is busier than one in which no thread runs.
        time.sleep(1.5 * LINK_TIMEOUT_S)
        before = saved()
        rank_one.resume()
        wait_for_a_save(before)

        machines[1].set_link("down")
        assert [finish(agent, 120)[0] for agent in agents] == [1, 1]
        for output, other in zip(outputs(), (1, 0), strict=True):
            error = f"The machine of rank {other} ({ADDRESSES[other]}) has stopped answering. Check"
            assert error in output.partition("error: ")[2], output

        machines[1].set_link("up")
        resumed_from = saved()
        last = {"trainer.stop_after_step": resumed_from + 2}
        assert [finish(agent, 300)[0] for agent in launch(machines, settings | last)] == [0, 0], "\n".join(outputs())

    assert f"step_{resumed_from}" in outputs()[0]
    assert saved() == resumed_from + 2
    alone = rlcore.run("sft", settings | last | {"trainer.output_dir": tmp_path / "alone"}).metrics
    losses = [line["loss"] for line in lines(run / "metrics.jsonl")]
    assert losses == pytest.approx([line["loss"] for line in alone], rel=1e-3)


def test_collectives_take_the_given_interface_unless_the_user_or_infiniband_offers_another(tmp_path):
    program = """
import json, os, subprocess, sys
from rlcore.runtime.collectives import interface_settings

def show():
    print(json.dumps(interface_settings(sys.argv[1])))

show()
os.environ["GLOO_SOCKET_IFNAME"] = "mine"
show()
os.environ["NCCL_CONF_FILE"] = sys.argv[2]
show()
del os.environ["NCCL_CONF_FILE"]
subprocess.run("ip link add ib0 type veth peer name other && ip address add 198.51.100.1/24 dev ib0", shell=True)
show()
"""
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=bond0\n")
    with two_machines(tmp_path) as (first, _):
        command = first.command(sys.executable, "-c", program, ADDRESSES[0], tmp_path / "nccl.conf")
        _, output = finish(start(command))
    nccl = {"NCCL_SOCKET_IFNAME": "=cable0"}
    assert list(map(json.loads, output.splitlines())) == [nccl | {"GLOO_SOCKET_IFNAME": "cable0"}, nccl, {}, {}]
