"""The launcher for many devices and machines."""

import asyncio
import os
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlcore.config import Count, Positive
from rlcore.contracts import Device, Workers
from rlcore.errors import RunError, UsageError, WorkerDied
from rlcore.launchers import torchrun
from rlcore.launchers.ray_cluster import connected, reserve
from rlcore.registry.targets import send_user_code_by_value
from rlcore.runtime.collectives import LOOPBACK
from rlcore.runtime.concurrency import gather

# These describe a machine or a process. Every other variable goes to the workers.
_NOT_FORWARDED = re.compile(
    r"(RAY|SLURM|KUBERNETES|NVIDIA|LD|CONDA|XDG)_.*|PYTHON.*|.*_VISIBLE_DEVICES|OMP_NUM_THREADS|"
    r"PATH|HOME|HOSTNAME|USER|PWD|TMPDIR|VIRTUAL_ENV|CUDA_HOME"
)
_CLOSE_S = 10


@dataclass
class RayLauncher:
    workers: Count = 1  # of the policy, each with a device
    address: str | None = None  # of a cluster to join, or "auto"; unset starts a private one on this machine
    wait_s: Positive = 120.0  # for the cluster to have room
    cpus_per_worker: Positive = 1.0  # reserved for each
    port_range: tuple[Count, Count] | None = None  # first and last, for the workers' rendezvous

    def __post_init__(self) -> None:
        if not find_spec("ray"):
            raise ValueError("ray is not installed. Install it with `pip install ray`.")
        if torchrun.world_size() > 1:
            raise ValueError("Ray starts its own workers. Run it without torchrun, or set launcher=inline.")
        if self.port_range and not self.port_range[0] <= self.port_range[1] < 2**16:
            raise ValueError("port_range must be [first, last], with ports below 65536.")
        self._actors: list[Any] = []
        self._stack = ExitStack()

    async def start(self, device: Device, sizes: Mapping[str, int | None]) -> dict[str, Workers]:
        private = self._stack.enter_context(connected(self.address))
        import ray

        from rlcore.launchers.ray_worker import RayWorker

        counts = {name: size or self.workers for name, size in sizes.items()}
        total, bundle = sum(counts.values()), {device.ray_resource: 1.0} | {"CPU": self.cpus_per_worker}
        group = reserve(bundle, total, self.wait_s, private)
        self._stack.callback(ray.util.remove_placement_group, group)
        send_user_code_by_value(ray.cloudpickle)
        others = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")}
        actor = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), resources=others)(RayWorker)
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        self._actors = [actor.options(scheduling_strategy=place(group, index)).remote() for index in range(total)]

        environment = {name: value for name, value in os.environ.items() if not _NOT_FORWARDED.fullmatch(name)}
        environment |= {"HOME": str(Path.home())} if private else {}
        threads = max(int(ray.cluster_resources()["CPU"] // total if private else self.cpus_per_worker), 1)
        surroundings = (environment, str(Path.cwd()), sys.path, threads)
        homes = await gather(_result(actor.adopt.remote(*surroundings), "A worker") for actor in self._actors)
        # Neighbouring ranks share a machine, as hybrid sharding and sequence parallelism want.
        placed = iter(sorted(zip(homes, self._actors, strict=True), key=lambda pair: pair[0]))
        pools = {name: [next(placed) for _ in range(count)] for name, count in counts.items()}
        spread = len({address for _, address in homes}) > 1
        return dict(zip(pools, await gather(self._join(device, spread, *pool) for pool in pools.items()), strict=True))

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):  # one that is stuck in a collective with a failed one is killed below
                closing = asyncio.gather(*(actor.close.remote() for actor in self._actors), return_exceptions=True)
                await asyncio.wait_for(closing, _CLOSE_S)
        finally:
            self._actors = []
            self._stack.close()  # removing the placement group ends its actors

    async def _join(
        self, device: Device, spread: bool, name: str, members: list[tuple[tuple[str, str], Any]]
    ) -> Workers:
        addresses, actors = [address for (_, address), _ in members], [actor for _, actor in members]
        host = addresses[0] if spread else LOOPBACK
        port = await _result(actors[0].open_store.remote(host, self.port_range), name) if len(actors) > 1 else 0
        await gather(
            _result(
                actor.join.remote(device, name, rank, len(actors), host, port, spread), f"rank {rank} of the {name}"
            )
            for rank, actor in enumerate(actors)
        )
        return _Pool(name, actors)


class _Pool:
    def __init__(self, name: str, actors: list[Any]) -> None:
        self.size, self._name, self._actors = len(actors), name, actors

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await self._call(rank, function, *args)
        except RunError as error:
            if type(error) is RunError and self.size > 1:  # a collective fails on the living before Ray reports a death
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        gather(self._call(each, _arrived_at_once) for each in range(self.size)), _CLOSE_S
                    )
            raise

    async def hold(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        result = self._actors[rank].call.remote(function, *args)
        await self.call(rank, _arrived, result)  # reports a failure, without fetching the result here
        return result

    async def _call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        return await _result(self._actors[rank].call.remote(function, *args), f"rank {rank} of the {self._name}")


def _arrived(*_: Any) -> None:
    pass


async def _arrived_at_once(*_: Any) -> None:
    pass


async def _result(reference: Awaitable[Any], name: str) -> Any:
    from ray import exceptions

    try:
        return await reference
    except exceptions.RayTaskError as error:
        known = isinstance(error.cause, UsageError | RunError)
        raise (error.cause if known else RunError(f"{name} failed:\n{error}")) from None
    except exceptions.RayError as error:
        remedy = "It may have run out of memory. trainer.max_restarts lets a run restart itself."
        raise WorkerDied(f"The process of {name} has died. {remedy}\n{error}") from None
