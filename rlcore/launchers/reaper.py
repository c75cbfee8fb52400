"""Ends a private cluster's processes when its owner ends, however that happens.

After a SIGKILL, Ray's own agents would stay for a minute.
"""

import select
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def reaping(processes: Iterable[psutil.Process], scratch: Path) -> Iterator[None]:
    """Kill `processes` and their descendants, and remove `scratch`, when this context or this process ends."""
    command = [sys.executable, "-m", __name__, str(scratch), *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _watch(scratch: str, *pids: str) -> None:
    known = set()
    for pid in pids:
        with suppress(psutil.Error):
            known.add(psutil.Process(int(pid)))
    roots = list(known)
    is_over = False
    while not is_over:
        is_over = bool(select.select([sys.stdin], [], [], 1)[0])  # It is readable once the owner has closed the pipe.
        for root in roots:
            with suppress(psutil.Error):
                known.update(root.children(recursive=True))
    for process in known:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id has not passed to another process.
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
