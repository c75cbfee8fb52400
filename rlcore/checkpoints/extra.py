"""The content "extra": all of a run's state that is not a model's or an optimiser's."""

import random
from typing import Any

import numpy as np
import torch

from rlcore.concurrency import gather, resolved
from rlcore.contracts import Device, Namespace
from rlcore.learner import Learner
from rlcore.roles import call_all

_STATEFUL = ("source", "agent", "reward", "advantage", "loss")


def controller_state(learner: Learner) -> dict[str, Any]:
    config = learner.config
    parts = {group: getattr(config.components, group) for group in _STATEFUL}
    states = {group: part.state() for group, part in parts.items() if callable(getattr(part, "state", None))}
    return {
        "components": {g: {"name": config.names[g], "state": s} for g, s in states.items()},
        "random": _generators(),
        "kl": learner.kl.state(),
    }


async def workers_state(learner: Learner) -> dict[str, Any]:
    policy, budgets = learner.roles["policy"], {name: role.budget for name, role in learner.roles.items()}
    generators = await call_all(policy.workers, _worker_generators, policy.config.components.device)
    return {"budget": policy.budget, "budgets": budgets, "devices": policy.config.names["device"], "random": generators}


async def restore(
    learner: Learner, files: dict[str, bytes], controller: dict[str, Any], workers: dict[str, Any]
) -> None:
    """`files` are the source's."""
    config, policy = learner.config, learner.roles["policy"]
    learner.kl.restore(controller.get("kl", 1.0))
    if (len(workers["random"]), workers["devices"]) == (policy.workers.size, config.names["device"]):
        for name, budget in workers.get("budgets", {"policy": workers["budget"]}).items():
            if (role := learner.roles.get(name)) and role.config.engine.max_tokens_per_micro_batch == "auto":
                role.budget = budget  # which decides how sums are rounded
        states = enumerate(workers["random"])
        await gather(
            policy.workers.call(rank, _restore_worker, config.components.device, state) for rank, state in states
        )
    for group, saved in controller["components"].items():
        if saved["name"] == config.names[group]:
            extra = [files] if group == "source" and files else []
            await resolved(getattr(config.components, group).restore(saved["state"], *extra))
    _restore_generators(controller["random"])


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
    return _generators() | (
        {} if own.type == "cpu" else {"device": _text(torch.get_device_module(own).get_rng_state())}
    )


def _restore_worker(namespace: Namespace, device: Device, state: dict[str, Any]) -> None:
    _restore_generators(state)
    if "device" in state:
        torch.get_device_module(device.activate()).set_rng_state(_tensor(state["device"]))


def _text(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
