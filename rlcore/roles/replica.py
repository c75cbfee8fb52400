"""One copy of the rollout, on one worker or several."""

import asyncio
import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore.contracts import Device, Namespace, Place, Rollout, RolloutCapability, RolloutSetup, Workers, supports
from rlcore.episodes import Generation, Request
from rlcore.errors import ReplicaFailed
from rlcore.model.memory import explaining
from rlcore.runtime.collectives import LOOPBACK, reserved_port
from rlcore.runtime.concurrency import gather


class Replica:
    """Requests and answers travel many to a message, since a call to another process is dear."""

    def __init__(self, workers: Workers, ranks: Sequence[int], configured: Rollout, setup: RolloutSetup) -> None:
        self.workers, self.ranks, self.index = workers, ranks, setup.replica
        self._configured, self._setup = configured, setup
        self.is_up, self.starts = False, 0
        self.failure: ReplicaFailed | None = None
        self.state: Any = None  # what it resolved for itself

    async def start(self) -> None:
        setup = replace(self._setup, is_restart=self.starts > 0)
        self.starts, self.failure = self.starts + 1, None
        starts = (
            self.workers.call(w, _start, self._configured, replace(setup, rank=i)) for i, w in enumerate(self.ranks)
        )
        self.state, *_ = await gather(starts)
        self.is_up = True

    async def stop(self) -> None:
        self.is_up = False
        await gather(self.workers.call(rank, _stop, self.index) for rank in self.ranks)

    async def restore(self, state: Any) -> None:
        self.state = await self.workers.call(self.ranks[0], _restore, self.index, state)

    async def call(self, method: str, *args: Any) -> Any:
        return await self.run(_call, method, *args)

    async def submit(self, requests: dict[int, Request]) -> None:
        await self.run(_submit, requests)

    async def collect(self) -> list[tuple[int, Generation]]:
        """Waits for one answer, and returns all that there are, each with its request's number."""
        return await self.run(_collect)

    async def run(self, function: Any, *args: Any) -> Any:
        """`function(namespace, index, *args)` on its first worker."""
        try:
            return await self.workers.call(self.ranks[0], function, self.index, *args)
        except ReplicaFailed as error:
            self.failure = self.failure or error
            raise


# What follows runs on the workers.


@dataclass
class Hosted:
    rollout: Any
    rank: int  # of this worker in the replica
    requests: dict[asyncio.Task[Generation], int] = field(default_factory=dict)
    answered: asyncio.Queue[asyncio.Task[Generation]] = field(default_factory=asyncio.Queue)
    is_traced: bool = False


def locate(namespace: Namespace, device: Device, reserves: bool) -> Place:
    host, index = namespace.get("host", LOOPBACK), device.activate().index or 0
    visible = os.environ.get(device.visible_devices_variable or "")
    port = namespace["on_exit"].enter_context(reserved_port(host)) if reserves else 0
    return Place(host, visible.split(",")[index] if visible else str(index), port)


async def trace_replicas(namespace: Namespace, step: int | None) -> None:
    """Starts or ends the traces of the servers that this worker talks to."""
    for index, hosted in namespace.get("replicas", {}).items():
        if supports(hosted.rollout, RolloutCapability.SERVER) and not hosted.rank and (step or hosted.is_traced):
            hosted.is_traced = bool(step)
            with suppress(ReplicaFailed):  # which the next request finds too
                await hosted.rollout.profile(f"step_{step}_replica_{index}" if step else None)


async def _start(namespace: Namespace, configured: Rollout, setup: RolloutSetup) -> Any:
    rollout = copy.copy(configured)
    namespace.setdefault("replicas", {})[setup.replica] = Hosted(rollout, setup.rank)
    if not setup.is_restart:
        namespace["on_exit"].push_async_callback(_stop, namespace, setup.replica)
    with explaining(
        "as the rollout loaded", "Set rollout.colocate=false, or use a server with rollout.tensor_parallel_size."
    ):
        await rollout.start(replace(setup, engine=None if setup.overlaps else namespace.get("policy")))
    return rollout.state() if hasattr(rollout, "state") else None


async def _stop(namespace: Namespace, index: int) -> None:
    if hosted := namespace["replicas"].pop(index, None):
        await hosted.rollout.close()


def _restore(namespace: Namespace, index: int, state: Any) -> Any:
    rollout = namespace["replicas"][index].rollout
    rollout.restore(state)
    return rollout.state()


async def _call(namespace: Namespace, index: int, method: str, *args: Any) -> Any:
    return await getattr(namespace["replicas"][index].rollout, method)(*args)


async def _submit(namespace: Namespace, index: int, requests: dict[int, Request]) -> None:
    hosted = namespace["replicas"][index]
    for number, request in requests.items():
        hosted.requests[task := asyncio.ensure_future(hosted.rollout.generate(request))] = number
        task.add_done_callback(hosted.answered.put_nowait)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # `_collect` reports the first


async def _collect(namespace: Namespace, index: int) -> list[tuple[int, Generation]]:
    hosted = namespace["replicas"][index]
    tasks = [await hosted.answered.get(), *(hosted.answered.get_nowait() for _ in range(hosted.answered.qsize()))]
    with explaining("in the rollout", "Lower rollout.memory_fraction or rollout.max_sequences."):
        return [(hosted.requests.pop(task), task.result()) for task in tasks]
