"""Ends a process that cannot shut down, since a thread that waits in a collective cannot be interrupted."""

import os
import sys
import threading
from collections.abc import Callable

SHUTDOWN_S = 30  # A process has this long to shut down cleanly once another rank is lost.


def exit_after(seconds: float, report: Callable[[], object]) -> threading.Timer:
    """Call `report` and end this process with status 1 after `seconds`, unless the returned timer is cancelled."""

    def end() -> None:
        try:
            report()
            sys.stdout.flush()
        finally:
            os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    return timer


def limit_shutdown(error: Exception) -> threading.Timer:
    """Print the error and end this process if it is still running after SHUTDOWN_S, unless the timer is cancelled."""
    return exit_after(SHUTDOWN_S, lambda: print(f"error: {error}", file=sys.stderr, flush=True))
