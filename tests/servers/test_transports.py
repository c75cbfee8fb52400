import asyncio
import json
import multiprocessing
import os
import socket
from contextlib import ExitStack, closing

import pytest
import torch
from safetensors.torch import load, save

from rlcore.builtin.devices import Cpu, Cuda
from rlcore.contracts import Place
from rlcore.roles.rollout import _in_device_order
from rlcore.roles.router import Router
from rlcore.runtime.collectives import LOOPBACK, loopback_settings, reserved_port
from rlcore.servers import transports
from rlcore.servers.inside.weight_receiver import Receiver


def receive(connection, device):
    """Keeps every tensor to the end, as a loader may."""
    os.environ.update(loopback_settings(), NCCL_HOSTID="receiver")  # or else NCCL refuses two ranks on one GPU
    receiver, kept = Receiver(0, device), {}
    while message := json.loads(connection.recv()):
        kept |= receiver.receive(message)
        connection.send(
            save({name: tensor.cpu().clone() for name, tensor in kept.items()}) if message.get("last") else None
        )


@pytest.mark.parametrize("device", [Cpu(), pytest.param(Cuda(), marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_tensors_of_any_size_and_dtype_arrive_whole_in_another_process(device, monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "sender")
    own, (connection, theirs) = device.activate(), multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=exec, args=_running(theirs, own), daemon=True)
    process.start()
    theirs.close()
    broadcaster, answers = transports.Broadcaster(LOOPBACK, 2, device, 120), []

    async def deliver(messages):
        connection.send(json.dumps(messages[0]))
        answers.append(await asyncio.to_thread(connection.recv))

    async def exercise():
        await asyncio.gather(
            deliver([{"join": broadcaster.invitation | {"first_rank": 1}}]), asyncio.to_thread(broadcaster.connect)
        )
        for transport in ("ipc", "collective") * 2:
            shapes = {"odd": (3,), "scalar": (), "empty": (0, 4), "several buffers": (70, 41), "a buffer": (512,)}
            tensors = {
                f"{name} {dtype}": (9 * torch.randn(shape, device=own)).to(dtype)
                for name, shape in shapes.items()
                for dtype in (torch.bfloat16, torch.float32, torch.int64)
            }
            tensors["transposed"] = torch.randn(5, 7, device=own).T
            sender, last = (
                (transports.through_memory, True)
                if transport == "ipc"
                else (transports.by_broadcast, broadcaster.group)
            )
            with closing(sender(tensors.items(), 4096, device, last)) as messages:
                await transports.pump(lambda: asyncio.to_thread(lambda: [next(messages)]), deliver)
            torch.testing.assert_close(load(answers[-1]), tensors, atol=0, rtol=0, check_device=False)

    try:
        asyncio.run(exercise())
    finally:
        process.kill()
        broadcaster.close()


def _running(*args):
    """pytest's test modules cannot be imported by name."""
    return "import runpy; runpy.run_path(file)['receive'](*args)", {"file": __file__, "args": args}


def test_replicas_workers_are_ordered_by_machine_and_then_by_device():
    places = [Place("b", "10"), Place("b", "9"), Place("a", "3"), Place("a", "1")]
    assert _in_device_order([0, 1, 2, 3], places) == [1, 0, 3, 2]


def test_idle_senders_keep_step():
    tensors = [(str(size), torch.zeros(size)) for size in (5, 3000, 1, 600)]
    sending, idle = (list(transports.through_memory(tensors, 4096, Cpu(), sends)) for sends in (True, False))
    assert [message["pieces"] for message in sending] == [message["pieces"] for message in idle]
    assert max(message["bytes"] for message in sending) == 2048


def test_reserved_port_is_given_to_nobody_else():
    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port(LOOPBACK)) for _ in range(500)]
        assert len(set(ports)) == 500
        socket.create_server((LOOPBACK, ports[0])).close()


def test_router_keeps_a_group_together_and_sends_new_ones_to_the_least_load():
    router = Router(2)
    with router.route("long", 100) as first, router.route("short", 10) as second, router.route("long", 100) as third:
        assert (first, second, third) == (0, 1, 0)
        with router.route("new", 150) as fourth, router.route("newer", 50) as fifth, router.route("newest", 1) as sixth:
            assert (fourth, fifth, sixth) == (1, 1, 0)
    with router.route("short", 1000), router.route("new", 1) as next_turn:
        assert next_turn == 1
        router.release("new")
        with router.route("new", 1) as afresh:
            assert afresh == 0
