"""Runs a logger on its own thread, so that a tracker's error or hang neither ends nor stalls the run."""

import contextvars
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlcore.config import Config
from rlcore.contracts import Logger, LoggerCapability, Metrics, Outcome, supports
from rlcore.errors import RunStopped
from rlcore.runtime.redaction import without_known

log = logging.getLogger("rlcore")

PATIENCE_S = 30.0  # how long the run waits for a logger that makes no progress


@contextmanager
def running_logger(logger: Logger, config: Config, folder: Path, total_steps: int) -> Iterator[Logger]:
    """Start a logger, yield the object that takes its steps, and close it with the outcome of the block."""
    running: Any = logger if supports(logger, LoggerCapability.INLINE) else BackgroundLogger(logger)
    running.start(config, folder, total_steps)
    outcome: Outcome = "failed"
    try:
        yield running
        outcome = "finished"
    except (RunStopped, KeyboardInterrupt):
        outcome = "stopped"
        raise
    finally:
        if supports(running, LoggerCapability.OUTCOME):
            running.set_outcome(outcome)
        running.close()


def is_outage(error: BaseException | None) -> bool:
    """Return whether a network error caused this one.

    HTTP clients wrap a socket's error in their own, so the whole chain is searched. An OSError that names a file comes
    from a disk.
    """
    while error:
        if isinstance(error, OSError) and error.filename is None:
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


class BackgroundLogger:
    """Makes every call on the same thread and in order, since a logger may hold a database connection."""

    supports = (LoggerCapability.OUTCOME,)

    def __init__(self, logger: Logger) -> None:
        self._logger: Any = logger
        self._name = type(logger).__name__
        self._steps: queue.SimpleQueue[tuple[int, Metrics] | None] = queue.SimpleQueue()  # None ends it
        self._outcome: Outcome = "finished"
        self._tried_start = threading.Event()
        self._start_error: BaseException | None = None
        self._busy_since: float | None = None
        self._last_success = 0.0
        self._has_warned = False  # it warns once for each spell of trouble
        self._is_abandoned = False

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Start the logger's thread. Raise for a mistake in its settings, but only warn of an outage."""
        arguments = (self._serve, lambda: self._logger.start(config, folder, total_steps))
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._thread.start()
        if not self._tried_start.wait(PATIENCE_S):
            self._tried_start.set()
            self._warn(f"has not started within {PATIENCE_S:.0f} s")
        if self._start_error:
            raise self._start_error

    def log(self, step: int, metrics: Metrics) -> None:
        """Queue the step without waiting, and warn if the logger has been stuck in one call for long."""
        self._steps.put((step, dict(metrics)))
        if (since := self._busy_since) and time.monotonic() - since > PATIENCE_S:
            self._warn(f"has not answered for {PATIENCE_S:.0f} s")

    def set_outcome(self, outcome: Outcome) -> None:
        """Keep the outcome, which the logger gets on its own thread just before it is closed."""
        self._outcome = outcome

    def close(self) -> None:
        """Wait for the queued steps, for as long as the logger keeps taking them."""
        self._steps.put(None)
        self._last_success = time.monotonic()
        while self._thread.is_alive() and (left := self._last_success + PATIENCE_S - time.monotonic()) > 0:
            self._thread.join(left)
        if self._thread.is_alive():
            self._is_abandoned = True
            log.warning(
                "The logger %s has not answered for %.0f s, so the run ends without it. It may lack the last steps, "
                "which are in metrics.jsonl.",
                self._name,
                PATIENCE_S,
            )

    def _serve(self, start: Callable[[], None]) -> None:
        error = self._call(start)
        if error and not is_outage(error) and not self._tried_start.is_set():
            self._start_error = error
            self._tried_start.set()
            return
        is_started = self._succeeded(error, "could not start")
        self._tried_start.set()

        waiting = []
        is_last = False
        while not is_last:
            item = self._steps.get()
            is_last = item is None
            if item:
                waiting.append(item)
            if not is_started and self._steps.empty() and not self._is_abandoned:
                is_started = self._succeeded(self._call(start), "could not start")
            while is_started and waiting and not self._is_abandoned:
                step, metrics = waiting.pop(0)
                self._succeeded(self._call(self._log, step, metrics), f"failed at step {step}")
        if is_started and (error := self._call(self._close)):
            log.warning("The logger %s failed at the end of the run: %s: %s", self._name, type(error).__name__, error)

    def _log(self, step: int, metrics: Metrics) -> None:
        # A name can hold a data source, which may be a URL with a password.
        self._logger.log(step, {without_known(name): value for name, value in metrics.items()})

    def _close(self) -> None:
        if supports(self._logger, LoggerCapability.OUTCOME):
            self._logger.set_outcome(self._outcome)
        self._logger.close()

    def _call(self, method: Callable[..., None], *arguments: object) -> BaseException | None:
        self._busy_since = time.monotonic()
        try:
            method(*arguments)
        except (Exception, SystemExit) as error:
            return error
        finally:
            self._busy_since = None
        self._last_success = time.monotonic()
        return None

    def _succeeded(self, error: BaseException | None, failure: str) -> bool:
        if error:
            self._warn(f"{failure} ({type(error).__name__}: {error})")
        elif self._has_warned:
            self._has_warned = False
            log.info("The logger %s works again.", self._name)
        return error is None

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("The logger %s %s. The run goes on, and metrics.jsonl has every step.", self._name, trouble)
