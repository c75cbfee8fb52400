"""Provides addresses, ports and settings for torch's process groups."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

import psutil
import torch.distributed as dist

from rlcore.runtime.sharing import Shared

# Ranks also wait for each other while one of them compiles, or writes the final model.
COLLECTIVE_TIMEOUT = timedelta(hours=1)
LOOPBACK = "127.0.0.1"

_process_group = Shared[None]()


def loopback_settings() -> dict[str, str]:
    """Return the environment variables that keep Gloo, NCCL and HCCL on loopback, except those already set."""
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, addresses in interfaces if any(a.address == LOOPBACK for a in addresses))
    return dict.fromkeys({"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"} - set(os.environ), loopback)


@contextmanager
def collectives_on_loopback() -> Iterator[None]:
    """Make the process groups that are created inside this context listen only on loopback."""
    os.environ.update(settings := loopback_settings())
    try:
        yield
    finally:
        for variable in settings:  # A later run may span machines.
            os.environ.pop(variable, None)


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
