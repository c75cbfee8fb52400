"""Settings for torch's process groups."""

import os
from datetime import timedelta

import psutil

# Ranks also wait for each other while one of them compiles, or writes the final model.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


def keep_collectives_on_loopback() -> None:
    """By default they listen on the machine's outside address."""
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, addresses in interfaces if any(a.address == "127.0.0.1" for a in addresses))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback)
