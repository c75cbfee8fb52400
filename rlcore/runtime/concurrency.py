"""What asyncio does not do as a run needs it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """The results in order. The first failure cancels the rest, and is raised as itself."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def settle(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """The same, but all run to their end, for work that must not stop half done."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]


async def resolved(result: Any) -> Any:
    """Of a call that may be to a coroutine function."""
    return await result if inspect.isawaitable(result) else result


async def quiet(count: Callable[[], int], turns: int = 8) -> None:
    """Returns once `count` has stayed the same for some turns of the event loop."""
    seen, calm = count(), 0
    while calm < turns:
        await asyncio.sleep(0)
        calm = calm + 1 if count() == seen else 0
        seen = count()


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on this thread, also inside a notebook's running loop, which waits meanwhile.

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
