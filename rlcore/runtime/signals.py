"""Turns the signals of a scheduler or a closed terminal, and the first Ctrl-C, into a request to save and stop."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

log = logging.getLogger("rlcore")
T = TypeVar("T")

WARNING_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@contextmanager
def ignoring(numbers: Iterable[signal.Signals]) -> Iterator[None]:
    """Ignore these signals within the block, and for good in the processes that it starts.

    A signal often goes to every process of a job, and the controller needs its workers alive to save.
    """
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in numbers if _is_main_thread()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopRequest:
    """Catches stop signals while it is entered, so that the run can save before it ends."""

    def __enter__(self) -> Self:
        """Install the signal handlers on the running event loop."""
        self._loop = asyncio.get_running_loop()
        self._requested: asyncio.Future[str] = self._loop.create_future()
        # nohup ignores SIGHUP, and a caller may have its own use for the others.
        unused = [number for number in WARNING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
        numbers = [signal.SIGINT, signal.SIGTERM, *unused] if _is_main_thread() else []
        self._previous = {number: signal.getsignal(number) for number in numbers}
        for number in numbers:
            self._loop.add_signal_handler(number, self._request, number)
        return self

    def __exit__(self, *_: object) -> None:
        for number in list(self._previous):
            self._restore(number)

    @property
    def cause(self) -> str | None:
        """The name of the signal that asked for a stop, or None if none has."""
        return self._requested.result() if self._requested.done() else None

    async def unless_requested(self, work: Awaitable[T]) -> T | None:
        """Return the result of `work`, or cancel it and return None if a stop is requested first.

        A scheduler's grace period may be shorter than the work.
        """
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self._requested]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return None if self.cause else task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _request(self, number: signal.Signals) -> None:
        if not self.cause:
            log.warning("Got %s: saving, then stopping. Ctrl-C now stops at once.", number.name)
            self._requested.set_result(number.name)
            self._restore(signal.SIGINT)

    def _restore(self, number: signal.Signals) -> None:
        self._loop.remove_signal_handler(number)
        signal.signal(number, self._previous.pop(number) or signal.SIG_DFL)
