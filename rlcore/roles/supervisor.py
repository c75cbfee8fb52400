"""Keeps a rollout's replicas running, with the policy's current weights."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from rlcore.config import Config
from rlcore.contracts import RolloutCapability, RolloutSetup, supports
from rlcore.errors import ReplicaFailed, RunError
from rlcore.roles.engine import EngineRole
from rlcore.roles.replica import Replica
from rlcore.roles.weight_sync import WeightSync
from rlcore.runtime.concurrency import gather

log = logging.getLogger("rlcore")


class Supervisor:
    """Restarts failed replicas, up to rollout.max_restarts times a step each, and syncs weights to them."""

    def __init__(
        self, config: Config, policy: EngineRole | None, replicas: Sequence[Replica], setup: RolloutSetup
    ) -> None:
        self.lock = policy.lock if policy else asyncio.Lock()
        self.awaits_policy = asyncio.Event()  # a replica has failed, and needs its weights
        self.restarts = 0  # since they were last reported
        self.version = 0
        self._replicas = replicas
        self._limit = config.rollout.max_restarts
        self._is_served = supports(config.components.rollout, RolloutCapability.SERVER)
        self._sync = policy and WeightSync(policy, replicas, setup)
        self._failures = Counter[int]()  # of each replica, in this step

    async def update(self, version: int) -> None:
        """Sync the policy's weights to all replicas as `version`, restarting any that fail."""
        self.version = version
        await self._revive(self._replicas)
        self._failures.clear()

    async def sync_again(self) -> None:
        """Repeat the last sync. Unlike `update`, this raises ReplicaFailed and restarts nothing."""
        if self._sync:
            await self._sync.send(self._replicas, self.version)

    async def restart(self, replica: Replica) -> None:
        """Restart a failed replica, once the policy is free to give it weights."""
        self.awaits_policy.set()
        async with self.lock:
            self.awaits_policy.clear()
            if replica.failure:  # or else a weight update has restarted it meanwhile
                await self._revive([replica])

    async def bring_up(self, replicas: Sequence[Replica]) -> None:
        """Start those of the replicas that are not running, after making room for them."""
        if down := [replica for replica in replicas if not replica.is_up]:
            if self._sync:
                await self._sync.make_room()
            await gather(replica.start() for replica in down)

    async def retire(self, replicas: Sequence[Replica]) -> None:
        """Stop the replicas that have failed, or raise RunError if one has failed too often in this step."""
        for replica in (each for each in replicas if each.is_up and each.failure):
            self._failures[replica.index] += 1
            if self._failures[replica.index] > self._limit:
                excerpt = await replica.call("log_excerpt") if self._is_served else ""
                raise RunError(
                    f"Replica {replica.index} has failed more than rollout.max_restarts={self._limit} times in a step. "
                    f"If it ran out of memory, lower rollout.memory_fraction.\n{replica.failure}\n{excerpt}"
                )
            log.warning("Replica %d is restarted, and its requests are retried. %s", replica.index, replica.failure)
            self.restarts += 1
            await replica.stop()

    async def _revive(self, replicas: Sequence[Replica]) -> None:
        """Restart and sync the replicas until all are running with the current weights."""
        while True:
            await self.retire(replicas)
            await self.bring_up(replicas)
            with suppress(ReplicaFailed):  # the replica has recorded its failure, so the next round restarts it
                return await self._sync.send(replicas, self.version) if self._sync else None
