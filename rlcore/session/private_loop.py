"""A Session owns an event loop, which runs on the caller's thread only while a call waits for it.

A background thread would be simpler, but reward functions may use signals, which only the main thread can, and
`breakpoint()` would not work there.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from rlcore.errors import UsageError
from rlcore.runtime.concurrency import outside_running_loop
from rlcore.runtime.console import show_logs
from rlcore.runtime.redaction import scrubbing_errors

T = TypeVar("T")

_SLICE_S = 0.005  # the longest that the caller's own event loop is kept waiting


class PrivateLoop:
    """Runs coroutines for plain callers, and for callers on any other event loop."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._tasks: set[asyncio.Task[Any]] = set()  # other event loops are waiting for these
        self._drivers: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}
        self._is_in_slice = False

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until the coroutine is done. This also works inside a notebook's running loop."""
        if self._loop.is_running():
            coroutine.close()
            raise UsageError(
                "This session is already busy with a call. From an agent, a reward or another coroutine, await the "
                "method's async form, such as session.generate_async."
            )
        with outside_running_loop(), show_logs():
            return self._runner.run(coroutine)

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await the coroutine from any event loop, which goes on with its other work meanwhile."""
        caller = asyncio.get_running_loop()
        if caller is self._loop:
            return await coroutine
        is_done = asyncio.Event()
        task = self._loop.create_task(coroutine)
        task.add_done_callback(self._finish)
        task.add_done_callback(lambda _: caller.is_closed() or caller.call_soon_threadsafe(is_done.set))
        self._tasks.add(task)
        if caller not in self._drivers:
            self._drivers[caller] = caller.create_task(self._drive(caller))
        try:
            await is_done.wait()
        except asyncio.CancelledError:
            task.cancel()
            raise
        with scrubbing_errors():
            return task.result()

    def close(self) -> None:
        """Cancel what is left, and free the loop."""
        with outside_running_loop():
            self._runner.close()

    async def _drive(self, caller: asyncio.AbstractEventLoop) -> None:
        """One driver serves all calls from a loop, so that calls that are made together arrive together."""
        try:
            while self._tasks and not self._loop.is_closed():
                if not self._loop.is_running():
                    self._run_slice()
                await asyncio.sleep(0)
        finally:
            del self._drivers[caller]

    def _run_slice(self) -> None:
        timer = self._loop.call_later(_SLICE_S, self._loop.stop)
        self._is_in_slice = True
        try:
            with outside_running_loop(), show_logs():
                self._loop.run_forever()
        finally:
            self._is_in_slice = False
            timer.cancel()

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if self._is_in_slice:
            self._loop.stop()
