"""Provides addresses, ports and settings for torch's process groups."""

import functools
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from rlcore.runtime.sharing import Shared

# Ranks also wait for each other while one of them compiles, or writes the final model.
COLLECTIVE_TIMEOUT = timedelta(hours=1)
LOOPBACK = "127.0.0.1"

_process_group = Shared[None]()


def loopback_settings() -> dict[str, str]:
    """Return the environment variables that keep Gloo, NCCL and HCCL on loopback, except those already set."""
    return interface_settings(LOOPBACK)


def interface_settings(address: str) -> dict[str, str]:
    """Return the environment variables that put collectives on the interface of `address`, except those already set.

    Left alone, gloo listens on whatever the host name resolves to, which is often loopback.
    NCCL takes the first interface that it finds, which may be a bridge that leads to no other machine.
    """
    interfaces = {name: {each.address for each in addresses} for name, addresses in psutil.net_if_addrs().items()}
    interface = next((name for name, addresses in interfaces.items() if address in addresses), None)
    if not interface:  # The address is translated on its way here.
        return {}
    settings = {"GLOO_SOCKET_IFNAME": interface}
    # NCCL prefers IP over InfiniBand, which is faster than the controller's network.
    has_infiniband = any(name.startswith("ib") for name in _with_ipv4())
    if address == LOOPBACK:
        settings |= {"NCCL_SOCKET_IFNAME": interface, "HCCL_SOCKET_IFNAME": interface}
    elif not (has_infiniband or _nccl_files_name_an_interface()):
        settings["NCCL_SOCKET_IFNAME"] = f"={interface}"  # Without the =, eth1 would match eth10 too.
    return {name: value for name, value in settings.items() if name not in os.environ}


def _with_ipv4() -> list[str]:
    interfaces = psutil.net_if_addrs().items()
    return [name for name, addresses in interfaces if any(each.family == socket.AF_INET for each in addresses)]


def _nccl_files_name_an_interface() -> bool:
    """Return whether NCCL's own files choose an interface, since a variable would override them."""
    files = [Path(os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf"), Path("/etc/nccl.conf")]
    lines = [line for file in files if os.access(file, os.R_OK) for line in file.read_bytes().splitlines()]
    return any(line.startswith(b"NCCL_SOCKET_IFNAME=") for line in lines)


@contextmanager
def collectives_on(address: str) -> Iterator[None]:
    """Make the process groups that are created inside this context listen on the interface of `address`."""
    os.environ.update(settings := interface_settings(address))
    try:
        yield
    finally:
        for variable in settings:  # A later run may use other machines.
            os.environ.pop(variable, None)


def collectives_on_loopback() -> AbstractContextManager[None]:
    """Make the process groups that are created inside this context listen only on loopback."""
    return collectives_on(LOOPBACK)


def background_group() -> Any:
    """Return a gloo group of all ranks for a second thread, since two threads' collectives would interleave in one.

    Every rank must make its first call at the same point. The launchers make it when their workers join.
    """
    return _gloo_group(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _gloo_group(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def leave_process_group() -> None:
    """Destroy the default process group and all others, unless they have been aborted."""
    _gloo_group.cache_clear()  # gloo closes its connections only when the last reference goes.
    if dist.is_initialized():
        dist.destroy_process_group()


def some_process_group(backend: str) -> AbstractContextManager[None]:
    """Return a context with the workers' own process group, or else with one of this process alone."""
    return _process_group.use(lambda: _own_process_group(backend))


@contextmanager
def _own_process_group(backend: str) -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    with collectives_on_loopback():
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


@contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Yield a port that is bound but not listening, so that only a server that is told of it can take it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]


def address_toward(peer: str) -> str:
    """Return this machine's address on the route to `peer`. No packet is sent."""
    family, *_, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)
        own = route.getsockname()[0]
    return LOOPBACK if own == "::1" else own
