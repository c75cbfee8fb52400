"""Estimates the memory of a device, and looks for a layout that fits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from rlcore.cli.checking.data import Shapes
from rlcore.contracts import EngineCapability, Need, RolloutCapability, needs, supports
from rlcore.errors import UsageError
from rlcore.launchers.torchrun import world_size
from rlcore.model.memory import Job, Parts, Widths
from rlcore.trainer.preparing import Prepared

_USABLE = 0.95  # of a device's memory, beside its driver's and the allocator's share
_MOST_WORKERS = 4096


def describe_memory(run: Prepared, shapes: Shapes, device_gib: float | None) -> Iterator[str]:
    config, device = run.config, run.config.components.device
    if not supports(config.components.engine, EngineCapability.ESTIMATES):
        yield f"engine={config.names['engine']} gives no estimate"
        return
    if not (device_gib or device.available()):
        raise UsageError(f"This machine has no {config.names['device']}. Give its memory, as in --device-gib 80.")
    is_cpu, workers = not device_gib and config.names["device"] == "cpu", workers_of(run)
    total = device_gib * 2**30 if device_gib else device.memory()[1] / (workers if is_cpu else 1)
    own = torch.bfloat16 if device_gib else device.dtype
    dtype = own if config.model.dtype == "auto" else getattr(torch, config.model.dtype)
    job = Job(None, workers, dtype, is_cpu, trains=False, free=total, longest=shapes.longest, tokens=0, budget=None)
    phase, parts = peak_of(run, shapes, job, {})
    figures = ", ".join(f"{name} {size / 2**30:,.1f}" for name, size in parts.items() if size >= 2**30 / 20)
    peak = sum(parts.values())
    yield f"about {peak / 2**30:,.1f} of {total / 2**30:,.1f} GiB on each of {workers} workers, in {phase}"
    yield from [figures] * bool(figures)
    if peak > _USABLE * total:
        raise UsageError(f"The run would not fit. {_remedy(run, shapes, job)}")


def workers_of(run: Prepared) -> int:
    return getattr(run.config.components.launcher, "workers", world_size())


def peak_of(run: Prepared, shapes: Shapes, job: Job, changes: dict[str, Any]) -> tuple[str, Parts]:
    """On a device of the policy's, with `changes` to the options of every engine. UsageError if a layout is wrong."""
    config, resident, phases = run.config, Parts(), dict[str, Parts]()
    updates = -(-config.data.train_batch_size // (config.algorithm.mini_batch_size or config.data.train_batch_size))
    job = replace(job, tokens=(shapes.prompt_tokens + shapes.own_tokens) // updates)
    for role, (own, model) in run.models.items():
        is_here = role == "policy" or getattr(config, role).colocate
        engine: Any = replace(own.components.engine, **changes)  # type: ignore[type-var]
        budget, free = own.engine.max_tokens_per_micro_batch, job.free - sum(resident.values()) * is_here
        asked = replace(job, model=model, trains=role in ("policy", "critic"), free=free)
        asked = replace(asked, workers=job.workers if is_here else getattr(config, role).workers or job.workers)
        estimate = engine.estimate(replace(asked, budget=None if budget == "auto" else budget))
        if is_here:
            resident |= estimate.resident if role == "policy" else {role: sum(estimate.resident.values())}
            phases["training" if role == "policy" else f"the {role}'s pass"] = estimate.working
    if Need.ROLLOUT in needs(config.components.source) and config.rollout.colocate:
        kept, sampling = _rollout(run, shapes, replace(job, free=job.free - sum(resident.values())), changes)
        resident |= kept
        if config.algorithm.max_staleness:
            phases = {name: working | sampling for name, working in phases.items()}
        else:
            phases["sampling"] = sampling
    phase = max(phases, key=lambda name: sum(phases[name].values()))
    return phase, resident | phases[phase]


def _rollout(run: Prepared, shapes: Shapes, job: Job, changes: dict[str, Any]) -> tuple[Parts, Parts]:
    """What it holds throughout, and while it samples. Its cache takes what it needs of what is free."""
    config, widths, size = run.config, Widths.of(run.model.config), job.dtype.itemsize
    rollout, staleness = config.components.rollout, config.algorithm.max_staleness
    weights = run.model.parameters[0] * size / getattr(rollout, "tensor_parallel_size", 1)
    is_embedded = supports(rollout, RolloutCapability.EMBEDDED)
    is_offloaded = changes.get("param_offload", getattr(config.components.engine, "param_offload", False))
    weights *= not (is_embedded and job.workers == 1 and not staleness and not is_offloaded)  # it shares the engine's
    share = (getattr(rollout, "memory_fraction", None) or 0.7) / (2 if staleness else 1)
    room = share * (job.free - weights) if is_embedded else share * job.free - weights
    prompts = config.data.train_batch_size
    needed = prompts * widths.cache_bytes(shapes.prompt_tokens / prompts, size)
    needed += shapes.episodes * widths.cache_bytes(shapes.own_tokens / max(shapes.episodes, 1), size)
    needed *= (staleness + 1) / job.workers
    cache = max(min(needed, room) if is_embedded else room, widths.cache_bytes(shapes.longest, size))
    logits = min(shapes.episodes / job.workers, 512) * widths.vocabulary * 12
    sampling = {"cache": cache, "logits": logits}
    return (
        ({"rollout's weights": weights}, sampling) if is_embedded else ({}, sampling | {"rollout's weights": weights})
    )


def _remedy(run: Prepared, shapes: Shapes, job: Job) -> str:
    """The fewest workers first, and for those, the layout that costs the least speed."""
    engine: Any = run.config.components.engine
    for workers in itertools.takewhile(lambda n: n <= _MOST_WORKERS, (job.workers * 2**power for power in range(13))):
        for changes in engine.layouts(workers):
            try:
                _, parts = peak_of(run, shapes, replace(job, workers=workers), changes)
            except (UsageError, ValueError):
                continue
            if sum(parts.values()) <= _USABLE * job.free:
                keys = [
                    f"engine.{key}={str(value).lower()}"
                    for key, value in changes.items()
                    if getattr(engine, key) != value
                ]
                keys += [f"launcher=ray launcher.workers={workers}"] * (workers != job.workers)
                return f"This would, in about {sum(parts.values()) / 2**30:,.1f} GiB: {' '.join(keys)}"
        if job.is_cpu:  # whose workers share its memory
            break
    return "No layout would. Try model.lora_rank, shorter sequences, rollout.colocate=false or another engine."
