"""These functions run on the workers. Whatever may hang or crash runs in a child process, which can be killed."""

import asyncio
import json
import os
import platform
import socket
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from rlcore.cli.cluster import probes
from rlcore.contracts import Device, Namespace
from rlcore.errors import RunError
from rlcore.registry import Registry
from rlcore.runtime.collectives import LOOPBACK
from rlcore.servers.process import environment_for
from rlcore.servers.transports import through_memory


class Unjoined:
    """Stands for a device whose workers join no process group, since joining is one of the things to check."""

    collective_backend = ""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle asks before `_device` is set.
            raise AttributeError(name)
        return getattr(self._device, name)


def machine(namespace: Namespace) -> str:
    """Return this machine's name, with the address by which other machines reach it."""
    host = namespace.get("host", LOOPBACK)
    return socket.gethostname() + ("" if host == LOOPBACK else f" ({host})")


def versions(namespace: Namespace) -> dict[str, str]:
    """Return the versions of Python, torch, transformers, rlcore and its plugins."""
    libraries = {"python": platform.python_version()} | {name: version(name) for name in ("torch", "transformers")}
    return libraries | {plugin.package: plugin.version for plugin in Registry().plugins}


def copy_file(namespace: Namespace, file: Path, name: str) -> None:
    """Copy a file to a new name in its folder."""
    try:
        file.with_name(name).write_text(file.read_text())
    except FileNotFoundError:
        raise RunError("the controller's file is not there") from None
    except OSError as error:
        raise RunError(error.strerror) from None


async def all_reduce(
    namespace: Namespace, device: Device, backend: str, name: str, rank: int, size: int, limit_s: float
) -> Any:
    """Return what `probes.all_reduce` measures, or None if it has given up because another rank failed."""
    store = namespace["store"]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    meeting = probes.Meeting(store.host, store.port, name, rank, size)
    return await _in_child(os.environ, limit_s, probes.all_reduce, device, backend, meeting)


async def ipc(namespace: Namespace, device: Device, limit_s: float) -> None:
    """Send a tensor by weight sync's own sender to a process that has a server's environment."""
    sent = torch.randint(2**20, (256,))
    environment = environment_for(sys.executable) | {"LOCAL_RANK": os.environ.get("LOCAL_RANK", "0")}
    with closing(through_memory([("probe", sent.to(device.activate()))], 2**22, device, True)) as sender:
        received = await _in_child(environment, limit_s, probes.receive, device, next(sender))
    if received != sent.tolist():
        raise RunError("the other process read other values than were sent")


async def _in_child(environment: Mapping[str, str], limit_s: float, *call: Any) -> Any:
    """Make a call in a new process, and raise RunError if it fails or takes too long."""
    command = [sys.executable, "-P", "-c", f"from {probes.__name__} import serve; serve()"]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=environment)
    try:
        output, _ = await asyncio.wait_for(child.communicate(cloudpickle.dumps((limit_s, *call))), limit_s)
    except TimeoutError:
        raise RunError(f"it has not finished within {limit_s:g} s") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    *others, last = output.decode(errors="replace").split(probes.MARK)
    sys.stderr.write("".join(others) if others else last)  # NCCL_DEBUG writes to standard output.
    if not others:
        raise RunError(f"its process has ended with status {child.returncode}")
    answer = json.loads(last.splitlines()[0])
    if "error" in answer:
        raise RunError(answer["error"])
    return answer["result"]
