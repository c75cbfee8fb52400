"""A role is the controller's view of an engine or a rollout, wherever its workers are."""

from rlcore.roles.engine import EngineRole
from rlcore.roles.placement import call_all, compute_dtype, start_workers
from rlcore.roles.rollout import RolloutRole

__all__ = ["EngineRole", "RolloutRole", "call_all", "compute_dtype", "start_workers"]
