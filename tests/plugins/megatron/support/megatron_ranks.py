"""Ranks that are forked after one import, since importing takes far longer than any case."""

import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

import rlcore
from rlcore.runtime.collectives import collectives_on_loopback

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["rlcore.trainer.run", "rlcore.testing", "rlcore_megatron.weights", "rlcore_megatron.pipeline", "datasets", "peft"]
    + [f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_5", "qwen3_5_moe", "glm4_moe")]
)


def on_ranks(count, function, *args):
    """What `function(*args)` returns on each rank of a process group."""

    def in_group():
        if count > 1:
            dist.init_process_group("gloo")
        result = function(*args)
        if count > 1:
            dist.barrier()
        return result

    return _fork(count, in_group, function)


def run_on_ranks(count, *jobs):
    """Runs each (recipe, settings) in turn, as under torchrun."""
    _fork(count, lambda: [rlcore.run(*job) for job in jobs], run_on_ranks)


def _fork(count, task, origin):
    if (module := sys.modules[origin.__module__]).__name__.rpartition(".")[2].startswith("test_"):
        cloudpickle.register_pickle_by_value(module)  # which the ranks cannot import
    listener = socket.create_server(("127.0.0.1", 0))  # for the store that torchrun's agent would keep
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory() as folder:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"RANKS_FOLDER": folder}
        shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "HF_HUB_OFFLINE": 1}
        ranks = [
            _CONTEXT.Process(target=_main, args=(cloudpickle.dumps(task), shared | {"RANK": rank, "LOCAL_RANK": rank}))
            for rank in range(count)
        ]
        try:
            for rank in ranks:
                rank.start()
            while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and not any(
                r.exitcode for r in ranks
            ):
                assert wait(alive, 600), "the ranks hang"
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        errors = sorted(Path(folder).glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
        assert not any(rank.exitcode for rank in ranks), errors[0].read_text() if errors else "a rank died"
        return [cloudpickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _main(task, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    file = Path(os.environ["RANKS_FOLDER"], os.environ["RANK"])
    try:
        with collectives_on_loopback():
            file.write_bytes(cloudpickle.dumps(cloudpickle.loads(task)()))
    except BaseException:
        file.with_suffix(".error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
