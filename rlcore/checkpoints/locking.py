"""Keeps two runs out of one folder."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rlcore.errors import UsageError
from rlcore.storage import Folder

_LEASE_S = 60


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """By the kernel's lock where there is one, which ends with its process however that ends."""
    if folder.is_local:
        Path(folder.path).mkdir(parents=True, exist_ok=True)
        with Path(folder.path, ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another folder.") from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    raise
            else:
                try:
                    yield
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold the file open
                return
    with _leased(folder):
        yield


@contextmanager
def _leased(folder: Folder) -> Iterator[None]:
    """A file that its holder renews, and that others may take over once it has lapsed."""
    own, ended = {"host": socket.gethostname(), "pid": os.getpid()}, threading.Event()

    def renew() -> None:
        folder.write(".lease", json.dumps({**own, "time": time.time()}).encode())

    def refuse_if_held(ours: bool) -> None:
        with suppress(FileNotFoundError, ValueError):
            lease = json.loads(folder.read(".lease"))
            left = lease.pop("time") + _LEASE_S - time.time()
            gone = lease["host"] == own["host"] and not psutil.pid_exists(lease["pid"])
            if left > 0 and not gone and not (ours and lease == own):
                raise UsageError(
                    f"Another run (process {lease['pid']} on {lease['host']}) is writing to {folder}. Stop it, "
                    f"or choose another folder. If it has died, try again in {left:.0f} s."
                )

    def keep() -> None:
        while not ended.wait(_LEASE_S / 6):
            with suppress(Exception):  # the next save reports storage that has gone away
                renew()

    refuse_if_held(ours=False)
    renew()
    time.sleep(0.5)  # of two runs that start together, the later writer goes on
    refuse_if_held(ours=True)
    (thread := threading.Thread(target=keep, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(Exception):
            folder.remove(".lease")
