"""Enforces time limits on calls of users' code that share one event loop.

`asyncio.timeout` cannot stop a call that blocks the loop, and it charges every other call for the wait.
Here a heartbeat on the loop charges the calls that are awaiting.
When the heartbeat stops, a signal finds the call that is blocking the loop, and charges that call alone.
"""

import asyncio
import contextvars
import signal
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from rlcore.runtime.wakeup_filter import WakeupFilter

T = TypeVar("T")

_TICK_S = 0.02
_CPU_TICK_S = 0.2
_SIGNALS = (signal.SIGURG, signal.SIGVTALRM)


class OutOfTime(TimeoutError):
    """A call has run past the limit that `run_with_limit` gave it."""


class _Interrupted(BaseException):
    """Stops a blocking call. It is a BaseException, so that the function's own `except Exception` lets it through."""


@dataclass(eq=False)
class _Call:
    task: asyncio.Task[Any]
    limit_s: float
    ended: asyncio.Event  # set when the task is done or out of time
    started: float = field(default_factory=time.monotonic)
    used_s: float = 0.0

    @property
    def is_overdue(self) -> bool:
        return self.used_s >= self.limit_s

    def expire(self) -> None:
        self.task.cancel()
        self.ended.set()


# This is a context variable because the tasks that a call starts inherit it.
_running_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("running_call", default=None)
_clocks: dict[asyncio.AbstractEventLoop, "_Clock"] = {}


async def run_with_limit(work: Coroutine[Any, Any, T], seconds: float | None, may_block: bool) -> T:
    """Return the result of `work`, or raise OutOfTime.

    Unlike asyncio.timeout, it does not wait for `work` to heed its cancellation.
    Work that `may_block` is interrupted by a signal if the loop runs on the main thread.
    On another thread nothing can interrupt it, so OutOfTime is raised once it stops blocking.
    """
    if seconds is None:
        return await work
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()
    call = _Call(loop.create_task(work, context=context), seconds, asyncio.Event())
    context.run(_running_call.set, call)
    _clock_of(loop).add(call, may_block)
    try:
        await call.ended.wait()
    finally:
        call.task.cancel()
    if call.is_overdue:
        raise OutOfTime(f"no result within {seconds:g} seconds")
    if call.task.cancelled():
        raise RuntimeError("it cancelled itself")
    return call.task.result()


@contextmanager
def keeping_clock() -> Iterator[None]:
    """Keep the loop's clock running between calls that run one at a time, since each start costs a thread."""
    clock = _clock_of(asyncio.get_running_loop())
    clock.keepers += 1
    try:
        yield
    finally:
        clock.keepers -= 1
        clock.stop_if_unused()


def _clock_of(loop: asyncio.AbstractEventLoop) -> "_Clock":
    if loop not in _clocks:
        _clocks[loop] = _Clock(loop)
    return _clocks[loop]


class _Clock:
    """Charges the calls of one event loop for their time. It runs only while there are calls."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: set[_Call] = set()
        self.keepers = 0
        now = time.monotonic()
        self._last_beat = now
        self._last_sample = now
        self._charged_until = now
        self._next_beat = loop.call_later(_TICK_S, self._beat)
        self._previous_handlers: dict[signal.Signals, Any] = {}
        self._is_watching = False
        self._is_handling = False
        self._filter: WakeupFilter | None = None  # There is one only while the loop is stalled.
        self._stopped = threading.Event()

    def add(self, call: _Call, may_block: bool) -> None:
        self._calls.add(call)
        call.task.add_done_callback(lambda _: self._remove(call))
        if may_block and not self._is_watching:
            self._start_watching()

    def _remove(self, call: _Call) -> None:
        if not call.task.cancelled():
            call.task.exception()  # Otherwise asyncio would log the error of an abandoned call.
        call.ended.set()
        self._calls.remove(call)
        self.stop_if_unused()

    def stop_if_unused(self) -> None:
        if not self._calls and not self.keepers:
            self._stop()

    def _beat(self) -> None:
        self._last_beat = time.monotonic()
        self._close_filter()
        self._charge_waiting_calls()
        self._next_beat = self._loop.call_later(_TICK_S, self._beat)
        if self._previous_handlers:
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TICK_S)

    def _charge_waiting_calls(self) -> None:
        now = time.monotonic()
        elapsed = now - self._charged_until
        self._charged_until = now
        for call in self._calls:
            if not call.is_overdue and not call.task.done():
                # The cap spares a call when other work, such as a training step, has held up the loop.
                call.used_s += min(elapsed, now - call.started, call.limit_s / 10)
                if call.is_overdue:
                    call.expire()

    def _charge_blocking_call(self, call: _Call | None) -> bool:
        """Charge the call that is running now, if any, and return whether it has run out of time."""
        now = time.monotonic()
        since = max(self._charged_until, self._last_sample)
        self._last_sample = now
        if call is None or call not in self._calls or not self._is_stalled():
            return False
        self._charged_until = now
        call.used_s += now - max(since, call.started)
        if call.is_overdue:
            self._loop.call_soon_threadsafe(call.expire)
        return call.is_overdue

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if self._is_handling or self._stopped.is_set():  # one handler can interrupt another
            return
        self._is_handling = True
        try:
            if self._is_stalled():
                self._filter = self._filter or WakeupFilter(_SIGNALS)
                self._filter.forward()
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TICK_S)
            is_overdue = self._charge_blocking_call(_running_call.get())
        finally:
            self._is_handling = False
        # An exception inside asyncio's own code could leave the loop broken. The next signal tries again.
        if is_overdue and frame and not frame.f_globals.get("__name__", "").startswith("asyncio."):
            raise _Interrupted

    def _close_filter(self) -> None:
        if wakeups := self._filter:
            self._filter = None
            wakeups.close()

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._last_beat > 2 * _TICK_S

    def _start_watching(self) -> None:
        """Start looking for calls that block the loop.

        The CPU timer catches code that holds the GIL, such as a regex. SIGALRM stays free for the function's own use.
        """
        self._is_watching = True
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TICK_S)
        threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()

    def _watch(self, loop_thread: int) -> None:
        last_signal = 0.0
        wait_s = _TICK_S
        while not self._stopped.wait(_TICK_S) and not self._loop.is_closed():
            if not self._is_stalled():
                continue
            if self._previous_handlers:
                # A long call into C handles no signal, so they are sent less and less often.
                is_handled = self._last_sample >= last_signal
                if is_handled or time.monotonic() > last_signal + wait_s:
                    wait_s = _TICK_S if is_handled else 2 * wait_s
                    last_signal = time.monotonic()
                    signal.pthread_kill(loop_thread, signal.SIGURG)
            else:
                task = asyncio.current_task(self._loop)
                self._charge_blocking_call(next((call for call in list(self._calls) if call.task is task), None))

    def _stop(self) -> None:
        del _clocks[self._loop]
        self._next_beat.cancel()
        self._stopped.set()
        self._close_filter()
        if self._previous_handlers:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for number, handler in self._previous_handlers.items():
            # By default, a SIGVTALRM that is still on its way would end the process.
            signal.signal(number, handler if callable(handler) else signal.SIG_IGN)
