"""One connection to an MCP server, which many calls share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from rlcore_algos.calling import detach

START_S = 120


class NotConnected(Exception):
    """The connection could not be opened, so nothing was sent."""


class Connection:
    """A task of its own holds it, because the SDK wants a connection opened and closed by one task."""

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._client: Any = None
        self._fault = "it was closed"
        self._settled = asyncio.Event()  # it is open, or has failed to open
        self._unused = asyncio.Event()
        self._users = 0
        self._is_retired = False
        self._holder = detach(self._hold(connect))

    @property
    def is_usable(self) -> bool:
        return not (self._is_retired or self._holder.done())

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        self._users += 1
        try:
            await self._settled.wait()
            if self._client is None:
                raise NotConnected(self._fault)
            yield self._client
        finally:
            self._users -= 1
            if self._is_retired and not self._users:
                self._unused.set()

    def retire(self) -> None:
        """New calls must use another connection. This one closes once its calls have their answers."""
        self._is_retired = True
        if not self._users:
            self._unused.set()

    @property
    def is_closed(self) -> bool:
        return self._holder.done()

    async def close(self) -> None:
        self._is_retired = True
        self._unused.set()
        if not self._settled.is_set():
            self._holder.cancel()
        await asyncio.wait([self._holder])

    async def _hold(self, connect: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        try:
            async with asyncio.timeout(START_S) as limit, connect() as self._client:
                limit.reschedule(None)
                self._settled.set()
                await self._unused.wait()
        except Exception as error:
            self._fault = type(first_cause(error)).__name__  # without its text, which may repeat a key
        finally:
            self._client = None
            self._settled.set()


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
