"""A replica of the rollout on each of its workers."""

import asyncio
import copy
import itertools
import queue
from collections import defaultdict
from dataclasses import replace
from typing import Any

from rlcore.concurrency import gather, quiet
from rlcore.config import Config
from rlcore.contracts import Bucket, Namespace, Rollout, RolloutSetup, Workers
from rlcore.episodes import Generation, Request
from rlcore.model import Model
from rlcore.roles.engine import EngineRole
from rlcore.roles.placement import call_all, compute_dtype
from rlcore.weights import BUCKET_BYTES


class RolloutRole:
    """Requests and answers travel many to a message, since a call to another process is dear."""

    def __init__(self, config: Config, model: Model, workers: Workers, policy: EngineRole | None) -> None:
        self.config, self.model, self.workers, self.policy = config, model, workers, policy
        self._numbers = itertools.count()
        self._unsent: dict[int, dict[int, Request]] = defaultdict(dict)  # by replica and number
        self._answers: dict[int, dict[int, asyncio.Future[Generation]]] = defaultdict(dict)
        self._tasks: set[asyncio.Task[None]] = set()
        self._collecting: set[int] = set()

    async def start(self) -> None:
        parts = self.config.components
        setup = RolloutSetup(self.model, parts.device, await compute_dtype(self.config, self.workers))
        self.states = await call_all(self.workers, _start, parts.rollout, setup)  # what each resolved for itself

    async def restore(self, states: list[Any]) -> None:
        if len(states) == self.workers.size and None not in states + self.states:
            self.states = await gather(self.workers.call(rank, _restore, state) for rank, state in enumerate(states))

    async def generate(self, group: int, request: Request) -> Generation:
        """A group's requests go to one replica, which then computes their prompt once."""
        replica, number = group % self.workers.size, next(self._numbers)
        if not self._unsent:
            task = asyncio.create_task(self._send())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._unsent[replica][number] = request
        self._answers[replica][number] = answer = asyncio.get_running_loop().create_future()
        return await answer

    async def sleep(self) -> None:
        await gather(self._tasks)  # requests that an agent has abandoned
        if self.policy and self.policy.workers is self.workers:
            await call_all(self.workers, _call, "sleep")

    async def wake_with(self, version: int) -> None:
        """Wakes every replica, with the policy's present weights."""
        assert self.policy
        trainers = self.policy.workers
        if trainers is self.workers:
            await call_all(self.workers, _wake_beside_policy, version)
        else:
            await call_all(self.workers, _expect_buckets)
            await gather([call_all(self.workers, _take_buckets, version), self._relay(trainers)])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _relay(self, trainers: Workers) -> None:
        more = True
        while more:
            bucket, *_ = await gather(trainers.hold(rank, _next_bucket, rank == 0) for rank in range(trainers.size))
            more = all(await call_all(self.workers, _offer_bucket, bucket))

    async def _send(self) -> None:
        # Rounding depends on what shares a batch, so requests that are made together must arrive together.
        await quiet(lambda: sum(map(len, self._unsent.values())))
        unsent, self._unsent = self._unsent, defaultdict(dict)
        try:
            await gather(self._exchange(replica, requests) for replica, requests in unsent.items())
        except Exception as error:
            for answer in (answer for answers in self._answers.values() for answer in answers.values()):
                if not answer.done():
                    answer.set_exception(error)

    async def _exchange(self, replica: int, requests: dict[int, Request]) -> None:
        await self.workers.call(replica, _submit, requests)
        if replica not in self._collecting:
            self._collecting.add(replica)
            while self._answers[replica]:
                for number, generation in await self.workers.call(replica, _collect):
                    if not (answer := self._answers[replica].pop(number)).done():
                        answer.set_result(generation)
            self._collecting.remove(replica)


# What follows runs on the workers.


async def _start(namespace: Namespace, configured: Rollout, setup: RolloutSetup) -> Any:
    namespace["rollout"] = rollout = copy.copy(configured)
    namespace["requests"], namespace["answered"] = {}, asyncio.Queue()
    namespace["on_exit"].push_async_callback(rollout.close)
    await rollout.start(replace(setup, engine=namespace.get("policy")))
    return rollout.state() if hasattr(rollout, "state") else None


def _restore(namespace: Namespace, state: Any) -> Any:
    namespace["rollout"].restore(state)
    return namespace["rollout"].state()


async def _call(namespace: Namespace, method: str) -> Any:
    return await getattr(namespace["rollout"], method)()


async def _submit(namespace: Namespace, requests: dict[int, Request]) -> None:
    for number, request in requests.items():
        task = asyncio.ensure_future(namespace["rollout"].generate(request))
        namespace["requests"][task] = number
        task.add_done_callback(namespace["answered"].put_nowait)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # `_collect` reports the first


async def _collect(namespace: Namespace) -> list[tuple[int, Generation]]:
    """Waits for one answer, and returns all that there are."""
    answered = namespace["answered"]
    tasks = [await answered.get(), *(answered.get_nowait() for _ in range(answered.qsize()))]
    return [(namespace["requests"].pop(task), task.result()) for task in tasks]


async def _wake_beside_policy(namespace: Namespace, version: int) -> None:
    await namespace["rollout"].wake()
    await namespace["rollout"].update_weights(namespace["policy"].weights(BUCKET_BYTES), version)


def _next_bucket(namespace: Namespace, sends: bool) -> Bucket | None:
    if "stream" not in namespace:
        namespace["stream"] = namespace["policy"].weights(BUCKET_BYTES)
    if (bucket := next(namespace["stream"], None)) is None:
        del namespace["stream"]
        return None
    return {name: tensor.to("cpu", copy=True) for name, tensor in bucket.items() if sends}


def _expect_buckets(namespace: Namespace) -> None:
    namespace["buckets"] = queue.Queue(maxsize=1)


def _offer_bucket(namespace: Namespace, bucket: Bucket | None) -> bool:
    namespace["buckets"].put(bucket)
    return bucket is not None


async def _take_buckets(namespace: Namespace, version: int) -> None:
    await namespace["rollout"].update_weights(iter(namespace["buckets"].get, None), version)
