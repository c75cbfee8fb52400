"""Drives weight syncs, for every kind of rollout."""

from collections.abc import Sequence

from rlcore.contracts import RolloutCapability, RolloutSetup, supports
from rlcore.roles.engine import EngineRole
from rlcore.roles.local_delivery import LocalDelivery
from rlcore.roles.probe import probe, probe_by_disturbing
from rlcore.roles.replica import Replica
from rlcore.roles.server_delivery import ServerDelivery
from rlcore.runtime.concurrency import settle


class WeightSync:
    """Wakes replicas, delivers the policy's weights, and checks that they have reached each new server."""

    def __init__(self, policy: EngineRole, replicas: Sequence[Replica], setup: RolloutSetup) -> None:
        self._policy = policy
        self._is_served = supports(policy.config.components.rollout, RolloutCapability.SERVER)
        self._delivery = ServerDelivery(policy, len(replicas), setup) if self._is_served else LocalDelivery(policy)
        self._probed: set[tuple[int, int]] = set()  # replicas, each with the count of its starts

    async def make_room(self) -> None:
        """Free memory for a replica that is about to start or wake."""
        await self._delivery.make_room()

    async def send(self, replicas: Sequence[Replica], version: int) -> None:
        """Leave the replicas awake, with the policy's present weights."""
        await self.make_room()
        await settle(replica.call("wake") for replica in replicas)
        new = [each for each in replicas if self._is_served and (each.index, each.starts) not in self._probed]
        if new and self._delivery.may_go_unnoticed:
            await probe_by_disturbing(self._policy, new, lambda: self._delivery.deliver(new, version))
        await self._delivery.deliver(replicas, version)
        if new:
            await probe(self._policy, new)
            self._probed |= {(replica.index, replica.starts) for replica in new}
