"""Gives the policy's weights to replicas that live in their workers' own processes."""

import queue
from collections.abc import Sequence

from rlcore.concurrency import gather
from rlcore.contracts import Bucket, Namespace, RolloutSetup
from rlcore.roles.engine import EngineRole
from rlcore.roles.placement import call_all
from rlcore.roles.replica import Replica
from rlcore.weights import BUCKET_BYTES


class WeightSync:
    def __init__(self, policy: EngineRole, replicas: Sequence[Replica], setup: RolloutSetup) -> None:
        self._trainers = policy.workers

    async def make_room(self) -> None:
        pass  # one allocator serves both

    async def send(self, replicas: Sequence[Replica], version: int) -> None:
        """To all of them."""
        if (workers := replicas[0].workers) is self._trainers:
            await gather(replica.run(_wake_beside_policy, version) for replica in replicas)
            return

        async def relay() -> None:
            more, trainers = True, self._trainers
            while more:
                bucket, *_ = await gather(trainers.hold(rank, _next_bucket, rank == 0) for rank in range(trainers.size))
                more = all(await call_all(workers, _offer_bucket, bucket))

        await call_all(workers, _expect_buckets)
        await gather([*(replica.run(_take_buckets, version) for replica in replicas), relay()])


# What follows runs on the workers.


async def _wake_beside_policy(namespace: Namespace, index: int, version: int) -> None:
    rollout = namespace["replicas"][index].rollout
    await rollout.wake()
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
