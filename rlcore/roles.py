"""The controller's view of an engine or a rollout, wherever its workers are."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from rlcore import batches
from rlcore.concurrency import gather
from rlcore.config import Config, OptimConfig
from rlcore.contracts import EngineLayout, EngineSetup, Metrics, Rollout, RolloutSetup, Workers
from rlcore.episodes import Generation, Request
from rlcore.model import Model
from rlcore.objective import Objective, add_totals
from rlcore.planning import plan
from rlcore.weights import BUCKET_BYTES

Namespace = dict[str, Any]


def compute_dtype(config: Config) -> torch.dtype:
    name = config.model.dtype
    return config.components.device.dtype if name == "auto" else getattr(torch, name)


class EngineRole:
    """A model on its workers. It takes whole mini-batches, and plans how they are split."""

    def __init__(self, name: str, config: Config, optim: OptimConfig | None) -> None:
        self.name, self.config = name, config
        self.setup = EngineSetup(config.model, config.components.device, compute_dtype(config), optim)
        self.layouts: list[EngineLayout] = []  # by worker

    async def start(self) -> None:
        self.workers = await self.config.components.launcher.workers(self.name, self.setup.device)
        self.layouts = await self._on_all(_start_engine, self.name, self.config.components.engine, self.setup)

    async def call(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Runs `function(engine, *args)` on every worker."""
        return await self._on_all(_with_engine, self.name, function, *args)

    async def forward(self, batch: TensorDict) -> TensorDict:
        """The "logprobs" and "entropy" of the batch's trained tokens."""
        order, outputs = await self._deal(batch, "forward")
        return batches.reorder(batch, order, TensorDict.cat(outputs))

    async def forward_backward(self, batch: TensorDict, objective: Objective) -> Metrics:
        return add_totals((await self._deal(batch, "forward_backward", objective))[1])

    async def step(self, lr: float) -> float:
        return (await self.call(_method, "step", lr))[0]

    async def peak_memory(self) -> int:
        return max(await self._on_all(_peak_memory, self.setup.device))

    async def close(self) -> None:
        if self.layouts:
            await self._on_all(_close_engine, self.name)

    async def _on_all(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return await gather(self.workers.call(rank, function, *args) for rank in range(self.workers.size))

    async def _deal(self, batch: TensorDict, method: str, *args: Any) -> tuple[list[int], list[Any]]:
        """Returns the sequences in the order they were dealt, and a result for each micro-batch."""
        layout, rows = self.layouts[0], batch["sequences"]
        budget = self.config.engine.max_tokens_per_micro_batch
        plans = plan(
            rows["length"].tolist(),
            (rows["prefix"] * layout.shares_prefixes).tolist(),
            rows["group"].tolist(),
            layout.data_parallel_size,
            min(each.max_tokens_per_micro_batch for each in self.layouts) if budget == "auto" else budget,
        )
        orders = [[index for micro_batch in share for index in micro_batch] for share in plans]
        shares = batches.split(batch, orders)
        ranks = [each.data_parallel_rank for each in self.layouts]
        results = await gather(
            self.workers.call(
                worker, _with_engine, self.name, _run_share, method, shares[r], list(map(len, plans[r])), *args
            )
            for worker, r in enumerate(ranks)
        )
        # The workers of one data-parallel rank all return the same.
        by_rank = [results[ranks.index(rank)] for rank in range(len(plans))]
        return [i for order in orders for i in order], [result for share in by_rank for result in share]


class RolloutRole:
    """A replica of the rollout on each of its workers."""

    def __init__(self, config: Config, model: Model, policy: EngineRole | None) -> None:
        self.config, self.policy = config, policy
        self.setup = RolloutSetup(model, config.components.device, compute_dtype(config))
        self.replicas = 0

    async def start(self) -> None:
        self.workers: Workers = await self.config.components.launcher.workers("rollout", self.setup.device)
        self.replicas = self.workers.size
        await self._on_all(_start_rollout, self.config.components.rollout, self.setup)

    async def generate(self, group: int, request: Request) -> Generation:
        """A group's requests go to one replica, which then computes their prompt once."""
        return await self.workers.call(group % self.replicas, _rollout_method, "generate", request)

    async def sleep(self) -> None:
        await self._on_all(_rollout_method, "sleep")

    async def wake_with(self, version: int) -> None:
        """Wakes every replica, with the policy's present weights."""
        await self._on_all(_rollout_method, "wake")
        await self._on_all(_update_weights, version)

    async def close(self) -> None:
        await self._on_all(_close_rollout)

    async def _on_all(self, function: Callable[..., Any], *args: Any) -> None:
        await gather(self.workers.call(rank, function, *args) for rank in range(self.replicas))


# What follows runs on the workers.


def _start_engine(namespace: Namespace, name: str, engine: Any, setup: EngineSetup) -> EngineLayout:
    namespace[name] = copy.copy(engine)  # roles start their own copies of the one configured engine
    return namespace[name].start(setup)


def _with_engine(namespace: Namespace, name: str, function: Callable[..., Any], *args: Any) -> Any:
    return function(namespace[name], *args)


def _method(engine: Any, method: str, *args: Any) -> Any:
    return getattr(engine, method)(*args)


def _run_share(engine: Any, method: str, share: TensorDict, sizes: list[int], *args: Any) -> Any:
    selections = [part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
    return getattr(engine, method)(batches.split(share, selections), *args)


def _peak_memory(namespace: Namespace, device: Any) -> int:
    return device.peak_memory()


def _close_engine(namespace: Namespace, name: str) -> None:
    namespace.pop(name).close()


async def _start_rollout(namespace: Namespace, rollout: Rollout, setup: RolloutSetup) -> None:
    namespace["rollout"] = copy.copy(rollout)
    await namespace["rollout"].start(RolloutSetup(setup.model, setup.device, setup.dtype, namespace.get("policy")))


async def _rollout_method(namespace: Namespace, method: str, *args: Any) -> Any:
    return await getattr(namespace["rollout"], method)(*args)


async def _update_weights(namespace: Namespace, version: int) -> None:
    await namespace["rollout"].update_weights(namespace["policy"].weights(BUCKET_BYTES), version)


async def _close_rollout(namespace: Namespace) -> None:
    if "rollout" in namespace:
        await namespace.pop("rollout").close()
