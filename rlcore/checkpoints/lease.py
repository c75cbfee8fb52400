"""A lease locks storage that has no locks.

It is a file that its holder renews, and that others may take if it lapses.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from rlcore.errors import RunError, UsageError
from rlcore.weights.storage import Folder

log = logging.getLogger("rlcore")

_FILE = ".lease"
_LEASE_S = 60.0


class LeaseLost(RunError):
    """Another run has taken the folder, so this one may change nothing more there."""


@contextmanager
def leased(folder: Folder) -> Iterator[None]:
    """Hold the lease for the block.

    Every write through `folder` or its subfolders verifies it first, also on workers.
    """
    lease = Lease(folder.afresh())
    lease.acquire()
    folder.claim = lease
    ended = threading.Event()
    keeper = threading.Thread(target=_keep, args=(lease, ended), daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()
        if not lease.loss:
            folder.claim = None
        with suppress(Exception):  # a lease that cannot be released lapses by itself
            lease.release()


class Lease:
    """A lease is one process's claim on a folder, which lapses a minute after it was last renewed."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.loss: str | None = None  # the message, once it is lost
        self._holder = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex}

    def acquire(self) -> None:
        """Take the lease, or raise UsageError if a running process holds it."""
        record, etag = self._read()
        self._refuse_if_held(record)
        self._write(etag, time.time())
        time.sleep(0.5)  # where writes cannot be conditional, the later of two runs that start together goes on
        record, _ = self._read()
        if not self._is_ours(record):
            self._refuse_if_held(record)
            raise UsageError(f"Another run has just claimed {self.folder}. Stop it, or choose another folder.")

    def renew(self) -> None:
        """Extend the lease, or raise LeaseLost if another run has taken it."""
        _, etag = self._read_own()
        # The condition stops a request that an outage held up from overwriting the next holder's lease.
        self._write(etag, time.time())
        self._read_own()

    def verify(self) -> None:
        """Raise LeaseLost unless the lease is still held. Renew it if it could lapse during the coming write."""
        record, _ = self._read_own()
        if _seconds_left(record) < _LEASE_S / 2:
            self.renew()

    def raise_if_lost(self) -> None:
        """Raise LeaseLost if an earlier check found the lease taken, without reading the storage."""
        if self.loss:
            raise LeaseLost(self.loss)

    def release(self) -> None:
        """Remove the lease's file, or mark it as lapsed where the storage refuses deletes."""
        _, etag = self._read_own()
        if not self.folder.remove(_FILE):
            self._write(etag, renewed=0)

    def _read(self) -> tuple[dict[str, Any], str | None]:
        try:
            data, etag = self.folder.read_versioned(_FILE)
        except FileNotFoundError:
            return {}, None
        try:
            return json.loads(data), etag
        except ValueError:  # its holder died while writing it
            return {}, etag

    def _read_own(self) -> tuple[dict[str, Any], str | None]:
        """Read the lease, or raise LeaseLost.

        A missing file counts as lost, since the run that took it may have ended.
        """
        self.raise_if_lost()
        record, etag = self._read()
        if not self._is_ours(record):
            taker = f"Another run (process {record['pid']} on {record['host']})" if record else "Another run"
            self.loss = (
                f"{taker} has taken over {self.folder}, or its {_FILE} file was removed. This run stops, and changes "
                "nothing more there. A run loses its lease when it cannot reach the storage for a minute."
            )
        self.raise_if_lost()
        return record, etag

    def _write(self, etag: str | None, renewed: float) -> None:
        self.folder.write_if_unchanged(_FILE, json.dumps({**self._holder, "time": renewed}).encode(), etag)

    def _is_ours(self, record: dict[str, Any]) -> bool:
        return record.get("id") == self._holder["id"]

    def _refuse_if_held(self, record: dict[str, Any]) -> None:
        if not record or (left := _seconds_left(record)) <= 0:
            return
        has_died = record["host"] == self._holder["host"] and not psutil.pid_exists(record["pid"])
        if not has_died:
            raise UsageError(
                f"Another run (process {record['pid']} on {record['host']}) is writing to {self.folder}. Stop it, "
                f"or choose another folder. If it has died, try again in {left:.0f} s."
            )


def _seconds_left(record: dict[str, Any]) -> float:
    return record["time"] + _LEASE_S - time.time()


def _keep(lease: Lease, ended: threading.Event) -> None:
    is_failing = False
    while not ended.wait(_LEASE_S / 6):
        try:
            lease.renew()
            is_failing = False
        except LeaseLost as loss:
            log.warning("%s", loss)
            return
        except Exception as error:  # each file system raises its own error types
            if not is_failing:
                log.warning("The lease on %s could not be renewed, and is tried again: %s", lease.folder, error)
            is_failing = True
