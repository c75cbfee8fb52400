"""The replicas of a rollout, as one that does not fail."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from rlcore.concurrency import gather, settle
from rlcore.config import Config
from rlcore.contracts import Metrics, RolloutSetup, Workers
from rlcore.episodes import Generation, Request
from rlcore.errors import ReplicaFailed, RunError
from rlcore.model import Model
from rlcore.roles.dispatch import Dispatcher
from rlcore.roles.engine import EngineRole
from rlcore.roles.placement import call_all, compute_dtype, run_folder
from rlcore.roles.probe import probe
from rlcore.roles.replica import Replica, locate
from rlcore.roles.server_sync import ServerSync
from rlcore.roles.weight_sync import WeightSync
from rlcore.router import Router
from rlcore.servers import ServerRollout

log = logging.getLogger("rlcore")

_QUICK_PROBE, _LONG_PROBE = 4, 128  # tokens


class RolloutRole:
    def __init__(self, config: Config, model: Model, workers: Workers, policy: EngineRole | None) -> None:
        self.config, self.model, self.workers, self.policy = config, model, workers, policy
        self.runs_ahead = bool(policy and config.algorithm.max_staleness)
        self.awaits_policy = asyncio.Event()  # a replica has failed, and needs its weights
        self._requests = self._version = 0
        self._dispatchers: list[Dispatcher] = []
        self._failures = Counter[int]()  # of each replica, in this step
        self._counted: dict[tuple[int, int], Metrics] = {}  # by replica and start
        self._metrics = Counter[str]()

    async def start(self) -> None:
        config, rollout, device = self.config, self.config.components.rollout, self.config.components.device
        is_colocated = bool(self.policy and self.policy.workers is self.workers)
        self._sleeps, self._lock = (
            is_colocated and not self.runs_ahead,
            self.policy.lock if self.policy else asyncio.Lock(),
        )
        self._served = served = rollout if isinstance(rollout, ServerRollout) else None
        urls, size = served.urls if served else (), served.ranks if served and not served.urls else 1
        places, folder = await call_all(self.workers, locate, device, size > 1), await run_folder(self.workers)
        setup = RolloutSetup(
            self.model,
            device,
            await compute_dtype(config, self.workers),
            sleeps=self._sleeps,
            synced=self.policy is not None,
            kept_ids=bool(self.policy and config.rollout.truncates),
            experts=config.algorithm.routing_replay == "rollout",
            folder=Path(folder, "servers"),
            traces=Path(folder, "traces") if config.trainer.profile_steps else None,
            overlaps=is_colocated and self.runs_ahead,
        )
        self.replicas = []
        for index in range(len(urls) or self.workers.size // size):
            ranks = [rank % self.workers.size for rank in range(index * size, (index + 1) * size)]
            own = replace(setup, replica=index, places=tuple(places[rank] for rank in ranks))
            self.replicas.append(Replica(self.workers, ranks, rollout, own))
        self._router = Router(len(self.replicas))
        self._dispatchers = [Dispatcher(replica, self._restart, lambda: self._requests) for replica in self.replicas]
        self._sync = self.policy and (ServerSync if served else WeightSync)(self.policy, self.replicas, setup)
        await self._bring_up(self.replicas)
        await self._count()
        self._metrics.clear()  # an attached server has a past
        self._reported = time.perf_counter(), 0.0  # when, and how long the replicas had been busy

    @property
    def states(self) -> list[Any]:
        return [replica.state for replica in self.replicas]

    @property
    def error(self) -> Exception | None:
        """What has ended the run, whatever an agent made of it."""
        return next((each.error for each in self._dispatchers if each.error), None)

    async def restore(self, states: list[Any]) -> None:
        if len(states) == len(self.replicas) and None not in states + self.states:
            await gather(replica.restore(state) for replica, state in zip(self.replicas, states, strict=True))

    async def generate(self, group: Hashable, request: Request, due: int = 0) -> Generation:
        """A group's requests go to one replica, which then computes their prompt once, until it is released.

        Of those that are sent together, the ones that are `due` at the earliest step go first.
        """
        self._requests += 1
        with self._router.route(group, len(request.token_ids) + request.sampling.max_new_tokens) as replica:
            return await self._dispatchers[replica].ask((due << 48) + self._requests, request)

    def release(self, group: Hashable) -> None:
        self._router.release(group)

    async def settle(self) -> None:
        """Waits for requests that an agent has abandoned, and takes the replicas' counts."""
        await gather(each.settle() for each in self._dispatchers)
        await self._count()

    async def sleep(self) -> None:
        await self.settle()
        if self._sleeps:
            with suppress(ReplicaFailed):
                await settle(replica.call("sleep") for replica in self.replicas)
        await self._retire(self.replicas)  # a stalled one would hold on to its memory

    async def wake_with(self, version: int) -> None:
        """Wakes every replica, with the policy's present weights. Running requests end as "abort"."""
        async with AsyncExitStack() as stack:
            await gather(stack.enter_async_context(each.paused()) for each in self._dispatchers)
            self._version = version
            await self._revive(self.replicas)
            self._failures.clear()
            if self.runs_ahead and self.policy:  # stale episodes cannot show that a sync has failed
                with suppress(ReplicaFailed):
                    await self._probe(self.policy)
                await self._count()

    async def leave_policy(self) -> None:
        """Waits for a restart that is under way, whose probe may have the policy's weights disturbed."""
        async with self._lock:
            pass

    def metrics(self) -> Metrics:
        """Since the last call."""
        counts, self._metrics = self._metrics, Counter()
        (then, before), self._reported = (
            self._reported,
            (time.perf_counter(), fmean(d.busy_s for d in self._dispatchers)),
        )
        idle = 1 - (self._reported[1] - before) / (self._reported[0] - then)
        return {f"rollout/{name}": count for name, count in counts.items()} | {"perf/rollout_idle": max(idle, 0.0)}

    async def close(self) -> None:
        await gather(each.close() for each in self._dispatchers)

    async def _probe(self, policy: EngineRole) -> None:
        """With few tokens, since training waits. One of those can be far off by chance, so many must confirm it."""
        try:
            await probe(policy, self.replicas, _QUICK_PROBE)
        except RunError:
            await probe(policy, self.replicas, _LONG_PROBE)

    async def _restart(self, replica: Replica) -> None:
        self.awaits_policy.set()
        async with self._lock:
            self.awaits_policy.clear()
            if replica.failure:  # or else a weight update has restarted it meanwhile
                await self._revive([replica])

    async def _bring_up(self, replicas: Sequence[Replica]) -> None:
        if down := [replica for replica in replicas if not replica.is_up]:
            if self._sync:
                await self._sync.make_room()
            await gather(replica.start() for replica in down)

    async def _revive(self, replicas: Sequence[Replica]) -> None:
        """Leaves them running, with the present weights."""
        while True:
            await self._retire(replicas)
            await self._bring_up(replicas)
            with suppress(ReplicaFailed):  # which the replica has noted
                return await self._sync.send(replicas, self._version) if self._sync else None

    async def _retire(self, replicas: Sequence[Replica]) -> None:
        limit = self.config.rollout.max_restarts
        for replica in (each for each in replicas if each.is_up and each.failure):
            self._failures[replica.index] += 1
            if self._failures[replica.index] > limit:
                excerpt = await replica.call("log_excerpt") if self._served else ""
                raise RunError(
                    f"Replica {replica.index} has failed more than rollout.max_restarts={limit} times in a step. If it "
                    f"ran out of memory, lower rollout.memory_fraction.\n{replica.failure}\n{excerpt}"
                )
            log.warning("Replica %d is restarted, and its requests are retried. %s", replica.index, replica.failure)
            self._metrics["restarts"] += 1
            await replica.stop()

    async def _count(self) -> None:
        async def count(replica: Replica) -> None:
            with suppress(ReplicaFailed):
                key, counters = (replica.index, replica.starts), await replica.call("counters")
                self._metrics.update({n: c - self._counted.get(key, {}).get(n, 0) for n, c in counters.items()})
                self._counted[key] = counters

        if self._served:
            await gather(count(replica) for replica in self.replicas if replica.is_up and not replica.failure)
