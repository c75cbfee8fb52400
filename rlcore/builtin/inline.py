"""The launcher that keeps every role in this process."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from rlcore.contracts import Device, Workers


class LocalWorker:
    size = 1

    def __init__(self, device: Device) -> None:
        self._namespace: dict[str, Any] = {}
        self._compute = ThreadPoolExecutor(1, "rlcore-compute", initializer=device.activate)

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(self._namespace, *args)
        return await asyncio.wrap_future(self._compute.submit(function, self._namespace, *args))

    def close(self) -> None:
        self._compute.shutdown(cancel_futures=True)
        self._namespace.clear()


@dataclass
class Inline:
    def __post_init__(self) -> None:
        self._worker: LocalWorker | None = None

    async def workers(self, role: str, device: Device) -> Workers:
        self._worker = self._worker or LocalWorker(device)
        return self._worker

    async def close(self) -> None:
        if self._worker:
            self._worker.close()
