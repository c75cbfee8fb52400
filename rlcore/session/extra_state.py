"""The checkpoint content "extra" holds all of a run's state that is not a model's or an optimiser's."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlcore.contracts import Device, Namespace
from rlcore.roles import call_all
from rlcore.roles.started import Roles
from rlcore.runtime.concurrency import gather, resolved

if TYPE_CHECKING:
    from rlcore.session.core import SessionCore

WITHOUT_SOURCE = ("agent", "reward", "advantage", "loss")  # for a user's own loop, which has no source


def controller_state(session: SessionCore, groups: Sequence[str] = ("source", *WITHOUT_SOURCE)) -> dict[str, Any]:
    """Return the state of those components, of the KL coefficient and of this process's random generators."""
    config = session.config
    parts = {group: getattr(config.components, group) for group in groups}
    states = {group: part.state() for group, part in parts.items() if callable(getattr(part, "state", None))}
    return {
        "components": {group: {"name": config.names[group], "state": state} for group, state in states.items()},
        "random": _generators(),
        "kl": session.learner.kl.state(),
    }


async def workers_state(roles: Roles) -> dict[str, Any]:
    """Return the micro-batch budgets as they were resolved, and the random generators of the policy's workers."""
    policy = roles.engines["policy"]
    budgets = {name: role.budget for name, role in roles.engines.items()}
    generators = await call_all(policy.workers, _worker_generators, policy.config.components.device)
    return {"budget": policy.budget, "budgets": budgets, "devices": policy.config.names["device"], "random": generators}


async def restore(
    session: SessionCore, files: dict[str, bytes], controller: dict[str, Any], workers: dict[str, Any]
) -> None:
    """Go back to what `controller_state` and `workers_state` returned. `files` are the source's."""
    config = session.config
    pool = session.policy.workers
    session.learner.kl.restore(controller.get("kl", 1.0))
    if (len(workers["random"]), workers["devices"]) == (pool.size, config.names["device"]):
        for name, budget in workers.get("budgets", {"policy": workers["budget"]}).items():
            role = session.roles.engines.get(name)
            if role and role.config.engine.max_tokens_per_micro_batch == "auto":
                role.budget = budget  # the micro-batch size decides how sums are rounded
        device = config.components.device
        await gather(pool.call(rank, _restore_worker, device, state) for rank, state in enumerate(workers["random"]))
    for group, saved in controller["components"].items():
        if saved["name"] == config.names[group]:
            arguments = [saved["state"]]
            if group == "source" and files:
                arguments.append(files)
            await resolved(getattr(config.components, group).restore(*arguments))
    _restore_generators(controller["random"])


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Restore the global random generators after the block, since starting workers seeds this process too."""
    state = _generators()
    try:
        yield
    finally:
        _restore_generators(state)


def _generators() -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(key).tolist(), *rest],
        "torch": _text(torch.get_rng_state()),
    }


def _restore_generators(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(_tensor(state["torch"]))


def _worker_generators(namespace: Namespace, device: Device) -> dict[str, Any]:
    own = device.activate()
    state = _generators()
    if own.type != "cpu":
        state["device"] = _text(torch.get_device_module(own).get_rng_state())
    return state


def _restore_worker(namespace: Namespace, device: Device, state: dict[str, Any]) -> None:
    _restore_generators(state)
    if "device" in state:
        torch.get_device_module(device.activate()).set_rng_state(_tensor(state["device"]))


def _text(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
