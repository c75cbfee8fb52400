"""A model on its workers."""

import asyncio
import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import Row, collate, set_experts
from rlcore.batches.planning import plan
from rlcore.config import Config, ModelConfig, OptimConfig
from rlcore.contracts import (
    Device,
    Engine,
    EngineLayout,
    EngineSetup,
    Metrics,
    Namespace,
    Need,
    SourceCapability,
    Workers,
    supports,
)
from rlcore.errors import UsageError
from rlcore.model import Model
from rlcore.model.flops import Flops, encoder_flops
from rlcore.model.memory import explaining
from rlcore.objective import Objective, add_totals
from rlcore.roles.placement import ask_device, call_all, compute_dtype
from rlcore.runtime.compiling import taking_turns
from rlcore.runtime.concurrency import gather
from rlcore.runtime.watchdog import note_progress

_LESS_RESIDENT = "Raise launcher.workers, or set model.lora_rank or engine.param_offload=true."


class EngineRole:
    """Takes whole mini-batches, and plans how they are split."""

    def __init__(self, name: str, config: Config, model: Model, workers: Workers) -> None:
        self.name, self.config, self.model, self.workers = name, config, model, workers
        self.flops = Flops.of(model.config)
        # Held by whatever trains, saves or syncs it, since a rollout may ask for its weights at any time.
        self.lock = asyncio.Lock()
        self.updates_begun = 0
        self.has_failed = False  # some of its workers may then wait for ever in a collective

    async def start(self, optim: OptimConfig | None, beside_rollout: bool = False) -> None:
        config, device = self.config, self.config.components.device
        self.dtype = await compute_dtype(config, self.workers)
        self.peak_flops: float | None = await ask_device(config, self.workers, "peak_flops")
        setup = EngineSetup(
            settings_of(config, self.model),
            device,
            self.dtype,
            optim,
            config.trainer.seed,
            beside_rollout,
            supervised=self.name == "policy" and supports(config.components.source, SourceCapability.DEMONSTRATIONS),
            value_head=self.model.value_head,
            routing_replay=self.name == "policy" and bool(config.algorithm.routing_replay),
        )
        engine = config.components.engine
        try:
            self.layouts: list[EngineLayout] = await call_all(self.workers, _start, self.name, engine, setup)
        except UsageError as error:
            if self.name == "policy":
                raise
            keys = f"{self.name}.path and {self.name}.engine.*"
            raise UsageError(f"{error} This is about the {self.name}, whose own keys are {keys}.") from error
        budget = config.engine.max_tokens_per_micro_batch
        estimate = min(layout.max_tokens_per_micro_batch for layout in self.layouts)
        shares = 2 if beside_rollout and optim and config.algorithm.max_staleness else 1  # the rollout then stays awake
        self.budget = estimate // shares if budget == "auto" else budget

    async def call(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Runs `function(engine, *args)` on every worker."""
        with self._noting_failure():
            return await call_all(self.workers, _with_engine, self.name, function, *args)

    async def logprobs(self, rows: Sequence[Row], method: str = "forward") -> Tensor:
        """Of the rows' trained tokens. With a value head, the values of the states before them."""
        replays = self.name == "policy" and method == "forward"
        bare = [replace(row, columns={}, experts=row.experts if replays else None) for row in rows]
        results = await self._deal(bare, _forward, method, "values" if self.model.value_head else "logprobs")
        return torch.from_numpy(np.concatenate(_by_row(results, [row.count for row in rows])))

    async def route(self, rows: Sequence[Row]) -> Tensor:
        """The log-probabilities. The rows also get the experts that the model chose."""
        results = await self._deal([replace(row, columns={}) for row in rows], _forward_with_experts)
        logprobs, experts = ([(indices, pair[part]) for indices, pair in results] for part in (0, 1))
        set_experts(rows, _by_row(experts, [len(row.ids) for row in rows]))
        return torch.from_numpy(np.concatenate(_by_row(logprobs, [row.count for row in rows])))

    async def forward_backward(self, rows: Sequence[Row], objective: Objective) -> Metrics:
        rows = rows if self.name == "policy" else [replace(row, experts=None) for row in rows]
        results = await self._deal(rows, _forward_backward, objective, whole_groups=Need.GROUPS in objective.needs)
        return add_totals(totals for _, totals in results)

    async def step(self, lr: float) -> float:
        self.updates_begun += 1
        return (await self.call(_step, lr))[0]

    async def peak_memory(self) -> int:
        return max(await call_all(self.workers, _peak_memory, self.config.components.device))

    def flops_of(self, rows: Sequence[Row]) -> float:
        """Of one forward pass, in which a group's prompt counts once if the engine shares it."""
        prefixes = [row.prefix * self.layouts[0].shares_prefixes for row in rows]
        shared = {(row.group, prefix) for row, prefix in zip(rows, prefixes, strict=True)}
        starts = [max(row.prefix, row.overlap) * self.layouts[0].shares_prefixes for row in rows]
        own = sum(self.flops.of_tokens(start, len(row.ids)) for row, start in zip(rows, starts, strict=True))
        return own + sum(self.flops.of_tokens(0, p) for _, p in shared) + self.flops.head * sum(r.count for r in rows)

    def training_flops_of(self, rows: Sequence[Row]) -> float:
        """A backward pass costs two forward ones, or one without the weights' gradients. A frozen encoder has none."""
        settings, media = self.config.model, {(row.group, each.key): each for row in rows for each in row.media}
        encoding = sum(encoder_flops(self.model.config, each) for each in media.values())
        text_passes, encoder_passes = (2, 1) if settings.lora_rank else (3, 1 if settings.freeze_vision else 3)
        return text_passes * self.flops_of(rows) + encoder_passes * encoding

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.has_failed = self.workers.size > 1
            raise

    async def _deal(
        self, rows: Sequence[Row], function: Callable[..., Any], *args: Any, whole_groups: bool = False
    ) -> list[tuple[list[int], Any]]:
        """Each micro-batch's rows, by index, with its result."""
        layout, flops = self.layouts[0], self.flops
        plans = plan(
            [len(row.ids) for row in rows],
            [row.prefix * layout.shares_prefixes for row in rows],
            [row.group for row in rows],
            layout.data_parallel_size,
            self.budget,
            lambda start, stop: flops.of_tokens(start, stop) + flops.head * (stop - start),
            whole_groups,
            [row.overlap * layout.shares_prefixes for row in rows],
        )
        shares = [[[rows[index] for index in part] for part in parts] for parts in plans]
        ranks = [each.data_parallel_rank for each in self.layouts]
        with self._noting_failure():
            results = await gather(
                self.workers.call(worker, _with_engine, self.name, function, shares[rank], *args)
                for worker, rank in enumerate(ranks)
            )
        note_progress()
        by_rank = dict(zip(ranks, results, strict=True))  # the workers of one data-parallel rank all return the same
        return [pair for rank, parts in enumerate(plans) for pair in zip(parts, by_rank[rank], strict=True)]


def settings_of(config: Config, model: Model) -> ModelConfig:
    """A role's settings, with the folder or the commit that its model's name was resolved to."""
    return replace(config.model, path=model.settings.path, revision=model.settings.revision)


def _by_row(results: list[tuple[list[int], np.ndarray]], sizes: Sequence[int]) -> list[np.ndarray]:
    found: dict[int, np.ndarray] = {}
    for indices, values in results:
        found |= zip(indices, np.split(values, np.cumsum([sizes[index] for index in indices], dtype=int)), strict=False)
    return [found[index] for index in range(len(sizes))]


# What follows runs on the workers.


def _start(namespace: Namespace, name: str, configured: Engine, setup: EngineSetup) -> EngineLayout:
    namespace[name] = engine = copy.copy(configured)  # roles start their own copies of the one configured engine
    namespace["on_exit"].callback(engine.close)
    with explaining(f"as the {name} loaded", _LESS_RESIDENT):
        return engine.start(setup)


def _with_engine(namespace: Namespace, name: str, function: Callable[..., Any], *args: Any) -> Any:
    key = "engine" if name == "policy" else f"{name}.engine"
    in_passes = f"Lower {key}.max_tokens_per_micro_batch, or set {key}.activation_checkpointing=true."
    with taking_turns(), explaining(f"in the {name}", in_passes if function in _PASSES else _LESS_RESIDENT):
        return function(namespace[name], *args)


def _forward(engine: Engine, share: list[list[Row]], method: str, name: str) -> list[np.ndarray]:
    outputs: list[TensorDict] = getattr(engine, method)([collate(rows) for rows in share])
    return [output[name].numpy() for output in outputs]


def _forward_with_experts(engine: Any, share: list[list[Row]]) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = engine.forward_with_experts([collate(rows) for rows in share])
    return [(output["logprobs"].numpy(), experts.numpy()) for output, experts in pairs]


def _forward_backward(engine: Engine, share: list[list[Row]], objective: Objective) -> list[Metrics]:
    return engine.forward_backward([collate(rows) for rows in share], objective)


def _step(engine: Engine, lr: float) -> float:
    return engine.step(lr)


def _peak_memory(namespace: Namespace, device: Device) -> int:
    return device.peak_memory()


_PASSES = (_forward, _forward_with_experts, _forward_backward)
