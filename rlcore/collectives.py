"""Settings for torch's process groups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil

# Ranks also wait for each other while one of them compiles, or writes the final model.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


@contextmanager
def collectives_on_loopback() -> Iterator[None]:
    """By default they listen on the machine's outside address."""
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, addresses in interfaces if any(a.address == "127.0.0.1" for a in addresses))
    unset = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - set(os.environ)
    os.environ.update(dict.fromkeys(unset, loopback))
    try:
        yield
    finally:
        for variable in unset:  # a later run may span machines
            os.environ.pop(variable, None)
