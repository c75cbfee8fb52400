"""Notices when a machine of a torchrun job stops answering, and frees whatever waits for that machine.

A cut link or a machine that loses power closes no connection, so a collective would wait for its whole timeout.
Each rank therefore keeps one idle connection to the first rank, with TCP keep-alive.
Kernels answer the probes, so a rank that is busy, or that holds the GIL, is never taken for dead.
The connection carries no data, because TCP sends no keep-alive probes while data is waiting to be delivered.
"""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import psutil
import torch.distributed as dist

from rlcore.errors import RunError, UsageError
from rlcore.launchers.deadline import limit_shutdown
from rlcore.launchers.links import Host, Link, dial

log = logging.getLogger("rlcore")

TIMEOUT_VARIABLE = "RLCORE_LINK_TIMEOUT_S"
_PROBES = 5


class Lifelines:
    """Watches the first rank's links to all other machines, or another rank's link to the first."""

    def __init__(self) -> None:
        self.loss: RunError | None = None
        self._users = 0
        self._lock = threading.Lock()

    def connect(self, store: dist.Store, address: str, rank: int, size: int) -> None:
        """Start watching for the rest of this process's life. `address` is the first rank's."""
        self._interval_s = _timeout_s() // (_PROBES + 1)
        if rank == 0:
            host = Host("", size)
            store.set("lifeline", host.invitation)
            threading.Thread(target=self._accept, args=(host, size), daemon=True).start()
        else:
            with suppress(OSError, EOFError):  # The first rank has ended, or else the run's own connection fails too.
                self._watch(0, dial(address, store.get("lifeline"), rank))

    @contextmanager
    def needed(self) -> Iterator[None]:
        """Mark a block that needs the other ranks. A loss during it ends the process, by force if it must."""
        self.raise_if_lost()
        self._users += 1
        try:
            yield
        except dist.DistError:
            self.raise_if_lost()
            raise
        finally:
            self._users -= 1

    def raise_if_lost(self) -> None:
        """Raise RunError if a machine has stopped answering."""
        if self.loss:
            raise self.loss from None

    def _accept(self, host: Host, size: int) -> None:
        waiting = set(range(1, size))
        with closing(host):
            while waiting:
                if arrival := host.accept():
                    waiting.discard(arrival[0])
                    self._watch(*arrival)

    def _watch(self, rank: int, link: Link) -> None:
        if not link.is_remote:
            return
        with socket.socket(fileno=os.dup(link.connection.fileno())) as line:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, self._interval_s)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, self._interval_s)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        threading.Thread(target=self._wait, args=(rank, link), daemon=True).start()

    def _wait(self, rank: int, link: Link) -> None:
        try:
            with suppress(EOFError):  # The process has ended, which its other connections show as well.
                link.connection.recv_bytes()
        except OSError:
            with self._lock:
                if not self.loss:
                    self._declare_lost(f"The machine of rank {rank} ({link.peer}) has stopped answering.")
            _disconnect(link.peer)

    def _declare_lost(self, cause: str) -> None:
        self.loss = RunError(
            f"{cause} Check that machine and the network, and start the same command again to go on from the last "
            f"checkpoint. {TIMEOUT_VARIABLE} sets how long an outage may last."
        )
        if self._users:
            log.warning("%s", cause)  # NCCL's watchdog may end the process before the error is printed.
            limit_shutdown(self.loss)


def _timeout_s() -> int:
    text = os.environ.get(TIMEOUT_VARIABLE, "90")
    if not (text.isdecimal() and _PROBES < int(text) <= 86400):
        raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to whole seconds, from {_PROBES + 1} to 86400.")
    return int(text)


def _disconnect(peer: str) -> None:
    """Shut down this process's connections to a lost machine, which is the only way to wake gloo and torch's store."""
    addresses = (peer, f"::ffff:{peer}")
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.raddr.ip in addresses:
            with suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as duplicate:
                if duplicate.getpeername()[0] in addresses:  # The descriptor may have been reused since the listing.
                    duplicate.shutdown(socket.SHUT_RDWR)
