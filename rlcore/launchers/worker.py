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
from rlcore.runtime.collectives import (
    COLLECTIVE_TIMEOUT,
    LOOPBACK,
    background_group,
    collectives_on,
    leave_process_group,
)


class Worker:
    """Runs the controller's calls on one device, and keeps their state in a namespace that each call is given."""

    def __init__(self, device: Device) -> None:
        self._on_exit = AsyncExitStack()
        device.activate()  # Without this, the event loop's thread would open the first GPU.
        self._namespace: Namespace = {"on_exit": self._on_exit, "host": LOOPBACK}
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

    def connect(self, host: str, store: dist.Store | None) -> None:
        """Take the address by which other workers reach this one, and the pool's store if it has several workers."""
        self._namespace.update(host=host, store=store)
        self._on_exit.enter_context(collectives_on(host))

    async def close(self) -> None:
        """Wait for the running call, close whatever was started here, and free its memory."""
        await asyncio.to_thread(self._compute.shutdown, cancel_futures=True)
        await self._on_exit.aclose()
        self._namespace.clear()
        gc.collect()  # Models hold reference cycles, and a notebook's next run needs their memory.


def join_group(namespace: Namespace, backend: str, rank: int, size: int) -> None:
    """Join the pool's workers in torch's default process group, and in the gloo group that saves checkpoints.

    An empty `backend` joins nothing, which lets `rlcore doctor` reach workers whose collectives are broken.
    """
    if not backend:
        return
    try:
        store = namespace["store"]
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        namespace["on_exit"].callback(leave_process_group)
        background_group()  # A network that does not work then fails now, and not at the first save.
    except RuntimeError as error:
        raise RunError(
            f"The workers could not connect to each other. `rlcore doctor --cluster` finds out why.\n{error}"
        ) from None
