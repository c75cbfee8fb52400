"""Keeps two runs from writing to one folder."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlcore.checkpoints.lease import leased
from rlcore.errors import UsageError
from rlcore.weights.storage import Folder


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Lock the folder with flock, which ends with its process, or with a lease where the storage has no locks."""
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
    with leased(folder):
        yield
