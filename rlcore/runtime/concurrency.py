"""Adds to asyncio the ways of waiting that a run needs."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_SLOW_CALL_S = 0.05
_blocking_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Return the results in order. The first failure cancels the other tasks, and is raised unwrapped."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def settle(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Return the results in order, but let every task finish before a failure is raised."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]


async def resolved(result: Any) -> Any:
    """Await the result of a call if it is awaitable, and otherwise return it as it is."""
    return await result if inspect.isawaitable(result) else result


async def quiet(count: Callable[[], int], turns: int = 8) -> None:
    """Return once `count()` has stayed the same for `turns` iterations of the event loop."""
    seen = count()
    calm = 0
    while calm < turns:
        await asyncio.sleep(0)
        calm = calm + 1 if count() == seen else 0
        seen = count()


@asynccontextmanager
async def blocking_turn() -> AsyncIterator[None]:
    """Let calls that block the event loop run one at a time, with the loop running in between.

    Otherwise all the calls that are ready run back to back, and the loop sees a SIGTERM only after the last.
    """
    loop = asyncio.get_running_loop()
    async with _blocking_locks.setdefault(loop, asyncio.Lock()):
        await asyncio.sleep(0)  # the other ready calls now queue at the lock
        started = loop.time()
        yield
        if loop.time() - started > _SLOW_CALL_S:
            await asyncio.sleep(0.002)  # a stop needs several iterations of the loop to cancel the next call


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on this thread, even inside a notebook's running loop, which waits meanwhile.

    Another thread would not do: reward functions may use signals, which only the main thread can.
    """
    with outside_running_loop(), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


@contextmanager
def outside_running_loop() -> Iterator[None]:
    """Let another event loop run on this thread, while the one that is running waits."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
