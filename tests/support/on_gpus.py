"""Runs one layout's checks under torchrun. Where ranks outnumber the GPUs they share them, and NCCL uses sockets."""

import json
import multiprocessing
import os
import sys
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from weighted_sum import SHOWN, gradient_of

import rlcore
from rlcore.runtime.collectives import LOOPBACK, loopback_settings
from rlcore.servers import transports
from rlcore.servers.inside.weight_receiver import Receiver


def share_gpus():
    """NCCL refuses two ranks on one GPU, unless it takes them for different machines."""
    cards = torch.cuda.device_count()
    if 0 < cards < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % cards)


def train(settings, folder, checkpoint=None):
    """Goes on from the checkpoint if there is one, and otherwise writes one. Stores a gradient and the last weights."""
    with rlcore.Session("sft", settings) as session:
        shown = session.demonstrations(SHOWN)
        session.forward_backward(shown)
        gradient = gradient_of(session)
        session.optim_step()
        session.save(folder / "checkpoint")
        if checkpoint:
            session.load(checkpoint)
        session.forward_backward(shown)
        session.optim_step()
        session.export(folder / "model")
        save_file(gradient, folder / "gradient")
        session.run(session.policy.call(send_weights, session.config.components.device, folder))


def send_weights(engine, device, folder):
    """On every worker: syncs to a process that stands where a server would, by CUDA IPC and then by a broadcast."""
    is_sender = not dist.is_initialized() or dist.get_rank() == 0
    group = None
    if is_sender:
        connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=receive, args=(theirs, device.activate(), folder), daemon=True).start()
        theirs.close()
        broadcaster = transports.Broadcaster(LOOPBACK, 2, device, 120)
        connection.send(({"join": broadcaster.invitation | {"first_rank": 1}}, ""))
        broadcaster.connect()
        connection.recv()
        group = broadcaster.group
    for name, sender, last in (
        ("ipc", transports.through_memory, is_sender),
        ("collective", transports.by_broadcast, group),
    ):
        with closing(sender(transports.flatten(engine.weights(2**14)), 2**17, device, last)) as messages:
            for message in messages:
                if is_sender:
                    connection.send((json.loads(json.dumps(message)), name))
                    connection.recv()
    if is_sender:
        broadcaster.close()


def receive(connection, device, folder):
    os.environ.update(loopback_settings(), NCCL_HOSTID="receiver")
    receiver, kept = Receiver(0, device), {}
    while True:
        message, name = connection.recv()
        kept |= receiver.receive(message)
        if message.get("last"):
            save_file({key: kept.pop(key).cpu().clone() for key in list(kept)}, folder / name)
        connection.send(None)
        if message.get("last") and name == "collective":
            os._exit(0)


if __name__ == "__main__":
    share_gpus()
    job = json.loads(Path(sys.argv[1]).read_text())
    train(job["sft"], Path(sys.argv[1]).parent, job["checkpoint"])
    rlcore.run("grpo", job["grpo"])
