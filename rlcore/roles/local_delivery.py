"""Delivers the policy's weights to replicas that live in their workers' own processes."""

import queue
from collections.abc import Sequence

from rlcore.contracts import Bucket, Namespace
from rlcore.roles.engine import EngineRole
from rlcore.roles.placement import call_all
from rlcore.roles.replica import Replica
from rlcore.runtime.concurrency import gather
from rlcore.weights.views import BUCKET_BYTES


class LocalDelivery:
    """Hands weights over in the same process, or relays them through the launcher to another pool."""

    may_go_unnoticed = False

    def __init__(self, policy: EngineRole) -> None:
        self._trainers = policy.workers

    async def make_room(self) -> None:
        """Do nothing, since one allocator serves both training and sampling."""

    async def deliver(self, replicas: Sequence[Replica], version: int) -> None:
        """Give the policy's present weights to all replicas, which are awake."""
        if (workers := replicas[0].workers) is self._trainers:
            await gather(replica.run(_update_beside_policy, version) for replica in replicas)
            return

        async def relay() -> None:
            trainers = self._trainers
            more = True
            while more:
                bucket, *_ = await gather(trainers.hold(rank, _next_bucket, rank == 0) for rank in range(trainers.size))
                more = all(await call_all(workers, _offer_bucket, bucket))

        await call_all(workers, _expect_buckets)
        await gather([*(replica.run(_take_buckets, version) for replica in replicas), relay()])


# What follows runs on the workers.


async def _update_beside_policy(namespace: Namespace, index: int, version: int) -> None:
    rollout = namespace["replicas"][index].rollout
    await rollout.update_weights(namespace["policy"].weights(BUCKET_BYTES), version)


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


async def _take_buckets(namespace: Namespace, index: int, version: int) -> None:
    await namespace["replicas"][index].rollout.update_weights(iter(namespace["buckets"].get, None), version)
