"""The inline launcher starts no process. It uses this one, and under torchrun the other ranks too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlcore.contracts import Device, Workers
from rlcore.errors import UsageError
from rlcore.launchers import torchrun
from rlcore.launchers.worker import Worker


@dataclass
class Inline:
    """Runs every role in this process, or under torchrun in all of its ranks."""

    def __post_init__(self) -> None:
        self._workers: LocalWorkers | torchrun.Ranks | None = None

    async def start(self, device: Device, sizes: Mapping[str, int | None]) -> dict[str, Workers]:
        """Return one pool of workers, which all roles share."""
        if separate := sorted(set(sizes) - {"policy"}):
            raise UsageError(f"{separate[0]}.colocate=false needs processes of its own. Set launcher=ray.")
        if not device.available():
            raise UsageError("The chosen device is not available. Check its driver and torch, or set device=auto.")
        if torchrun.world_size() > 1:
            self._workers = ranks = torchrun.Ranks(device)
            await ranks.connect()
        else:
            self._workers = LocalWorkers(device)
        return {"policy": self._workers}

    async def close(self) -> None:
        """Close this process's worker, and release any other ranks."""
        if self._workers:
            await self._workers.close()


class LocalWorkers:
    """This pool has a single worker, in the controller's own process."""

    size = 1

    def __init__(self, device: Device) -> None:
        self._worker = Worker(device)

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function directly, without pickling its arguments or its result."""
        return await self._worker.call(function, *args)

    hold = call

    async def close(self) -> None:
        """Close everything that the worker holds."""
        await self._worker.close()
