"""Ends a run that has stopped making progress, and prints the stacks of all its processes."""

import asyncio
import logging
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from rlcore.contracts import Namespace, Workers
from rlcore.errors import RunError

log = logging.getLogger("rlcore")

_ANSWER_S = 10  # A worker has this long to send its stacks.
_SHUTDOWN_S = 40  # The run has this long to collect the stacks and shut down cleanly.
_progress = 0


def note_progress() -> None:
    """Tell the watchdog that some work has finished, which restarts its timeout."""
    global _progress
    _progress += 1


class Watchdog:
    """Watches from its own thread, since the event loop may be what hangs. It stays until the run has shut down."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._over = threading.Event()
        self._has_fired = False
        self._verdict = (
            f"Nothing has progressed for trainer.stall_timeout_s={timeout_s}. The stacks above show what each process "
            "waits for. If it was only slow, raise that key."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    @asynccontextmanager
    async def watching(self, pools: Mapping[str, Workers]) -> AsyncIterator[None]:
        """Raise RunError from the block if nothing progresses in time, after logging the stacks of these workers."""
        task = asyncio.current_task()
        left = threading.Event()
        if self._timeout_s:
            threading.Thread(target=self._watch, args=(self._timeout_s, task, pools, left), daemon=True).start()
        try:
            yield
        except asyncio.CancelledError:
            if not (self._has_fired and task):
                raise
            task.uncancel()
            raise RunError(self._verdict) from None
        finally:
            left.set()

    def _watch(self, timeout_s: float, task: Any, pools: Mapping[str, Workers], left: threading.Event) -> None:
        seen = _progress
        idle_waits = 0
        while idle_waits < 20:  # Counting waits instead of time keeps a suspended process from looking stalled.
            if left.wait(timeout_s / 20):
                return
            idle_waits = idle_waits + 1 if seen == _progress else 0
            seen = _progress
        self._has_fired = True
        log.error("The controller (process %d):\n%s", os.getpid(), _stacks(task.get_loop()))
        asyncio.run_coroutine_threadsafe(_report(pools, task), task.get_loop())
        if not self._over.wait(_SHUTDOWN_S):  # a thread that hangs cannot be ended
            print(f"error: {self._verdict}", file=sys.stderr, flush=True)
            os._exit(1)


async def _report(pools: Mapping[str, Workers], task: asyncio.Task[Any]) -> None:
    async def report(role: str, pool: Workers, rank: int) -> None:
        pid = 0
        stacks = "It does not answer."
        with suppress(Exception):
            pid, stacks = await asyncio.wait_for(pool.call(rank, _own_stacks), _ANSWER_S)
        if pid != os.getpid():
            log.error("Rank %d of the %s (process %s):\n%s", rank, role, pid or "unknown", stacks)

    await asyncio.gather(*(report(role, pool, rank) for role, pool in pools.items() for rank in range(pool.size)))
    task.cancel()


async def _own_stacks(namespace: Namespace) -> tuple[int, str]:
    return os.getpid(), _stacks(asyncio.get_running_loop())


def _stacks(loop: asyncio.AbstractEventLoop) -> str:
    """Format the stack of every thread and task. Equal stacks are printed once, with their count."""
    frames = [frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()]
    threads = Counter("".join(traceback.format_stack(frame)) for frame in frames)
    tasks = Counter(_awaited(task.get_coro()) for task in asyncio.all_tasks(loop))
    parts = [f"{count} x thread\n{stack}" for stack, count in threads.items()]
    return "".join(parts + [f"{count} x task\n{stack}" for stack, count in tasks.most_common()])


def _awaited(coroutine: Any) -> str:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(traceback.StackSummary.extract(iter(frames)).format())
