"""Defines what runs in each worker's process, under every launcher."""

import asyncio
import gc
import inspect
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

import torch.distributed as dist

from rlcore.contracts import Device, Namespace
from rlcore.errors import RunError, UsageError
from rlcore.runtime.collectives import COLLECTIVE_TIMEOUT, LOOPBACK, collectives_on_loopback


class Worker:
    """Runs the controller's calls on one device, and keeps their state in a namespace that each call is given."""

    def __init__(self, device: Device, host: str = LOOPBACK) -> None:
        self._device = device
        self._on_exit = AsyncExitStack()
        device.activate()  # Without this, the event loop's thread would open the first GPU.
        self._namespace: Namespace = {"on_exit": self._on_exit, "host": host}
        self._compute = ThreadPoolExecutor(1, "rlcore-compute", initializer=device.activate)

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Await a coroutine function on the event loop, or run any other on the worker's compute thread."""
        if inspect.iscoroutinefunction(function):
            return await function(self._namespace, *args)
        return await asyncio.wrap_future(self._compute.submit(function, self._namespace, *args))

    async def call_for_another(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Do as `call` does, but raise errors that can be pickled and that name this worker."""
        try:
            return await self.call(function, *args)
        except (UsageError, RunError) as error:
            raise type(error)(f"{error} (On {name}.)") from None
        except Exception:
            raise RunError(f"{name} failed:\n{traceback.format_exc().rstrip()}") from None

    async def join_group(self, store: dist.Store, rank: int, size: int, one_machine: bool) -> None:
        """Join the pool's workers in torch's default process group."""

        def join(namespace: Namespace) -> None:
            if one_machine:
                self._on_exit.enter_context(collectives_on_loopback())
            backend = self._device.collective_backend
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
            self._on_exit.callback(dist.destroy_process_group)

        await self.call(join)

    async def close(self) -> None:
        """Wait for the running call, close whatever was started here, and free its memory."""
        await asyncio.to_thread(self._compute.shutdown, cancel_futures=True)
        await self._on_exit.aclose()
        self._namespace.clear()
        gc.collect()  # Models hold reference cycles, and a notebook's next run needs their memory.
