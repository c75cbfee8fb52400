"""Manages one connection to an MCP server, which many calls share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from rlcore_algos.calling import detach

START_S = 120


class NotConnected(Exception):
    """The connection could not be opened, so nothing was sent."""


class Connection:
    """Holds the connection in its own task, because the SDK needs one task to both open and close it."""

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
        """This is true while new calls may use the connection, even if it is still opening."""
        return not (self._is_retired or self._holder.done())

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        """Wait for the connection and keep it open within the block. Raise NotConnected if it failed to open."""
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
        """Take the connection out of use. It closes once its running calls have their answers."""
        self._is_retired = True
        if not self._users:
            self._unused.set()

    @property
    def is_closed(self) -> bool:
        """This is true once the connection has closed, or has failed to open."""
        return self._holder.done()

    async def close(self) -> None:
        """Close the connection now, without waiting for its calls."""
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
    """Return the first exception inside any nested exception groups, which the SDK's task groups raise."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
