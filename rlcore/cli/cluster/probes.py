"""These functions run in a worker's child process, which makes one call and prints its outcome as JSON."""

import json
import math
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rlcore.contracts import Device
from rlcore.runtime.collectives import COLLECTIVE_TIMEOUT

MARK = "rlcore-probe: "  # This stands before the outcome, since libraries print too.
_REPEATS = 3


@dataclass(frozen=True)
class Meeting:
    """Says where the workers' children find each other: under `name`, in the pool's store."""

    host: str
    port: int
    name: str
    rank: int
    size: int

    def store(self) -> dist.Store:
        """Open a new connection to the store."""
        return dist.PrefixStore(self.name, dist.TCPStore(self.host, self.port, timeout=COLLECTIVE_TIMEOUT))


def serve() -> NoReturn:
    """Make the call that the worker has pickled to standard input."""
    limit_s, function, *args = pickle.load(sys.stdin.buffer)
    signal.alarm(math.ceil(limit_s) + 1)  # The worker may be gone by then.
    try:
        _end({"result": function(*args)})
    except Exception as error:
        _end({"error": f"{type(error).__name__}: {' '.join(str(error).split())}"[:600]})


def all_reduce(device: Device, backend: str, meeting: Meeting) -> dict[str, Any]:
    """Check and time an all-reduce. Return its bytes, its bus bandwidth in bytes a second, and the interface."""
    store = meeting.store()
    threading.Thread(target=_give_up_with_others, args=(meeting,), daemon=True).start()
    try:
        dist.init_process_group(backend, store=store, rank=meeting.rank, world_size=meeting.size)
        measured = _measure(torch.device("cpu") if backend == "gloo" else device.activate(), meeting)
    except Exception:
        store.set("failed", "")
        raise
    # Leaving early could break another rank's last all-reduce.
    store.set(f"done/{meeting.rank}", "")
    store.wait([f"done/{rank}" for rank in range(meeting.size)])
    return measured | {"interface": os.environ.get(f"{backend.upper()}_SOCKET_IFNAME", "").lstrip("=")}


def receive(device: Device, message: dict[str, Any]) -> list[int]:
    """Return the values of the one tensor in a message of weight sync, as a server's receiver reads them."""
    from rlcore.servers.inside.weight_receiver import Receiver  # Its package is slow to import.

    ((_, tensor),) = Receiver(0, device.activate()).receive(message)
    return tensor.tolist()


def _measure(where: torch.device, meeting: Meeting) -> dict[str, Any]:
    size = meeting.size
    mib = 16 if where.type == "cpu" else 256
    tensor = torch.full((mib * 2**18,), meeting.rank + 1.0, device=where)
    dist.all_reduce(tensor)
    if not tensor.eq(size * (size + 1) / 2).all():
        raise ArithmeticError("the sum is wrong")
    started = time.perf_counter()
    for _ in range(_REPEATS):
        dist.all_reduce(tensor)
    tensor[0].item()  # This waits for the device.
    seconds = (time.perf_counter() - started) / _REPEATS
    return {"bytes": tensor.nbytes, "bandwidth": 2 * (size - 1) / size * tensor.nbytes / seconds}


def _give_up_with_others(meeting: Meeting) -> None:
    """End this process soon after another rank has failed, so that only the ranks with an error are blamed."""
    with suppress(dist.DistError):
        meeting.store().wait(["failed"])
        time.sleep(3)  # This rank may be about to meet an error of its own.
        _end({"result": None})


def _end(outcome: dict[str, Any]) -> NoReturn:
    print(MARK + json.dumps(outcome), flush=True)
    os._exit(0)  # Shutting a broken process group down may hang.
