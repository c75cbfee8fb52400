"""The workers of a session, with the engines and the rollout that run on them."""

from pathlib import Path

from rlcore.config import Config
from rlcore.contracts import Workers
from rlcore.model import Model
from rlcore.roles.engine import EngineRole
from rlcore.roles.models import RoleModels
from rlcore.roles.placement import start_workers
from rlcore.roles.rollout import RolloutRole

TRAINED_ROLES = ("policy", "critic")


class Roles:
    """Starts and closes them. The rollout starts apart, since a session may never need it."""

    def __init__(self, config: Config, model: Model) -> None:
        self._config = config
        self._model = model
        self.workers: dict[str, Workers] = {}  # by role
        self.engines: dict[str, EngineRole] = {}
        self.rollout: RolloutRole | None = None

    @property
    def trained(self) -> list[EngineRole]:
        """The policy, and the critic if there is one."""
        return [self.engines[name] for name in TRAINED_ROLES if name in self.engines]

    @property
    def pools(self) -> dict[str, Workers]:
        """Each pool once, under the name of its first role."""
        pools: dict[str, Workers] = {}
        for role, pool in self.workers.items():
            if not any(pool is other for other in pools.values()):
                pools[role] = pool
        return pools

    async def start_workers(self, models: RoleModels, folder: Path, with_rollout: bool) -> None:
        """Start the processes. `folder` must be visible to all of them."""
        names = [*reversed(models), "rollout"] if with_rollout else list(reversed(models))
        self.workers = await start_workers(self._config, names, folder)

    async def start_engines(self, models: RoleModels, training: bool, leaves_room_for_rollout: bool) -> None:
        """Load each role's model, in the order of `models`."""
        for name, (config, model) in models.items():
            role = self.engines[name] = EngineRole(name, config, model, self.workers[name])
            optim = config.optim if training and name in TRAINED_ROLES else None
            is_beside_rollout = leaves_room_for_rollout and self.workers.get("rollout") is role.workers
            await role.start(optim, self._model if is_beside_rollout else None)

    async def start_rollout(self) -> RolloutRole:
        """Start the rollout's replicas."""
        self.rollout = RolloutRole(self._config, self._model, self.workers["rollout"], self.engines.get("policy"))
        await self.rollout.start()
        return self.rollout

    async def close(self) -> None:
        """Close the rollout and end the workers. This also works after a failed start."""
        try:
            if self.rollout:
                await self.rollout.close()
        finally:
            await self._config.components.launcher.close()
