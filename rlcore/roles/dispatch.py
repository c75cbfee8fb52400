"""Sends requests to one replica in batches, and retries those that its failure has lost."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from rlcore.episodes import Generation, Request
from rlcore.errors import ReplicaFailed
from rlcore.roles.replica import Replica
from rlcore.runtime.concurrency import quiet
from rlcore.runtime.watchdog import note_progress


class Dispatcher:
    """Queues the requests for one replica, and has the replica restarted if it fails."""

    def __init__(
        self, replica: Replica, restart: Callable[[Replica], Awaitable[None]], made: Callable[[], int]
    ) -> None:
        """`made` returns the number of requests that have been made to all replicas."""
        self.replica = replica
        self._restart = restart
        self._made = made
        self.error: Exception | None = None  # once set, this ends the run
        self._unsent: dict[int, Request] = {}  # by number; the lowest is sent first
        self._sent: dict[int, Request] = {}  # these are not answered yet
        self._answers: dict[int, asyncio.Future[Generation]] = {}
        self._gate = asyncio.Lock()  # held while nothing may be sent
        self._sender: asyncio.Task[None] | None = None
        self._collector: asyncio.Task[None] | None = None
        self._busy_s = 0.0
        self._busy_since: float | None = None

    @property
    def busy_s(self) -> float:
        """The total time, in seconds, for which the replica has had requests to work on."""
        return self._busy_s + (time.perf_counter() - self._busy_since if self._busy_since else 0)

    async def ask(self, number: int, request: Request) -> Generation:
        """Queue a request and wait for its answer. Among waiting requests, lower numbers are sent first."""
        if self.error:
            raise self.error
        self._unsent[number] = request
        answer = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        self._wake_sender()
        return await answer

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """End running requests as "abort", and hold new ones here, so that the replica itself can still be probed."""
        async with self._gate:
            with suppress(ReplicaFailed):
                if self._sent and not self.replica.failure:
                    await self.replica.call("pause")
                    await _ended(self._collector)
                    await self.replica.call("resume")
            await self._take_back()
            yield

    async def settle(self) -> None:
        """Wait until no request is queued or running."""
        while not all(task is None or task.done() for task in (self._sender, self._collector)):
            await _ended(self._sender, self._collector)

    async def close(self) -> None:
        """Stop sending and collecting, and make later requests fail."""
        self.error = self.error or ReplicaFailed("The rollout has closed.")
        for task in filter(None, (self._sender, self._collector)):
            task.cancel()
        await _ended(self._sender, self._collector)

    def _wake_sender(self) -> None:
        if not self.error and (self._sender is None or self._sender.done()):
            self._sender = asyncio.create_task(self._guarded(self._send))

    async def _send(self) -> None:
        while self._unsent:
            # Rounding depends on what shares a batch, so requests that are made together must arrive together.
            await quiet(self._made)
            if self.replica.failure:
                await self._take_back()
                await self._restart(self.replica)
            async with self._gate:
                if not self.replica.failure:
                    requests = dict(sorted(self._unsent.items()))
                    self._unsent = {}
                    self._sent |= requests
                    await self.replica.submit(requests)
                    if self._collector is None or self._collector.done():
                        self._collector = asyncio.create_task(self._guarded(self._collect))

    async def _collect(self) -> None:
        self._busy_since = time.perf_counter()
        try:
            while self._sent:
                for number, generation in await self.replica.collect():
                    del self._sent[number]
                    if not (answer := self._answers.pop(number)).done():
                        answer.set_result(generation)
                note_progress()
        except ReplicaFailed:
            self._requeue()
        finally:
            self._busy_s = self.busy_s
            self._busy_since = None

    async def _take_back(self) -> None:
        """Queue again the requests that a failed replica has not answered."""
        if self.replica.failure and self._collector:
            self._collector.cancel()
            await _ended(self._collector)
            self._requeue()

    def _requeue(self) -> None:
        self._unsent = self._unsent | self._sent
        self._sent = {}
        self._wake_sender()

    async def _guarded(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.error = error
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(error)


async def _ended(*tasks: asyncio.Task[None] | None) -> None:
    if started := [task for task in tasks if task]:
        await asyncio.wait(started)
