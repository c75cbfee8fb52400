"""Starts a server or attaches to one, and watches it. An exit or a stall fails every call to it."""

import asyncio
import os
import secrets
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rlcore.contracts import DeviceCapability, RolloutSetup, supports
from rlcore.episodes import Generation
from rlcore.errors import ReplicaFailed, RunError
from rlcore.runtime.collectives import LOOPBACK, loopback_settings, reserved_port
from rlcore.servers.client import Client
from rlcore.servers.inside import weight_receiver
from rlcore.servers.options import ServerOptions
from rlcore.servers.process import ServerProcess


@dataclass
class SupervisedServer(ServerOptions, ABC):
    """Every worker of a replica has one of these. The first on each machine runs a process, and rank 0 calls it."""

    inside: ClassVar[Path]  # The server can import the modules in this folder, as it can weight_receiver.

    async def start(self, setup: RolloutSetup) -> None:
        """Launch this machine's process if needed. On rank 0, wait until the server is ready, and start watching it."""
        self.setup = setup
        self._stack = AsyncExitStack()
        self._heard = time.monotonic()
        self.process: ServerProcess | None = None
        self._running: set[asyncio.Future[Any]] = set()
        self.folder = setup.folder or Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rlcore-")))
        if self.urls:
            url = self.urls[setup.replica]
            key = os.environ.get(self.key_variable, "")
        elif setup.places[setup.rank].host in [place.host for place in setup.places[: setup.rank]]:
            return
        else:
            url, key = await self._launch()
        if setup.rank == 0:
            self.client = Client(url, key, self.timeout_s)
            self._stack.push_async_callback(self.client.close)
            self.check_version(await self._await_server(), url)
            self._stack.callback(asyncio.create_task(self._watch()).cancel)

    async def log_excerpt(self) -> str:
        """Return the errors and the last lines of the server's log, or "" if it was not started here."""
        return f"From {self.process.log}:\n{self.process.excerpt()}" if self.process else ""

    async def close(self) -> None:
        """Stop watching, close the client, and kill the process if it was started here."""
        if hasattr(self, "_stack"):
            await self._stack.aclose()

    @property
    def machines(self) -> list[str]:
        """The addresses of this replica's machines, in the order of its ranks."""
        return list(dict.fromkeys(place.host for place in self.setup.places))

    def flags(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the command-line flags, with those that the device needs."""
        return super().flags({**settings, **self._device_settings()[0]})

    def _device_settings(self) -> tuple[dict[str, Any], dict[str, str]]:
        device: Any = self.setup.device if hasattr(self, "setup") else None
        return device.server_settings(self.package) if supports(device, DeviceCapability.BACKENDS) else ({}, {})

    async def _launch(self) -> tuple[str, str]:
        await asyncio.to_thread(self.check_installation)
        setup = self.setup
        key = secrets.token_hex(32)
        own = setup.places[setup.rank]
        port = self._stack.enter_context(reserved_port(LOOPBACK))
        machine = f"_machine_{self.machines.index(own.host)}" if setup.rank else ""
        self.process = process = ServerProcess(self.folder / f"replica_{setup.replica}{machine}.log")
        self._stack.push_async_callback(asyncio.to_thread, process.stop)
        arguments, settings = self.command(port, key, process.scratch)
        settings |= self._device_settings()[1]
        settings |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        if own.host == LOOPBACK:
            settings |= loopback_settings()
        if variable := setup.device.visible_devices_variable:
            settings[variable] = ",".join(place.device for place in setup.places if place.host == own.host)
        process.start(self.interpreter, arguments, settings, [self.inside, Path(weight_receiver.__file__).parent])
        return f"http://{LOOPBACK}:{port}", key

    async def _await_server(self) -> str:
        """Wait until the server is ready, and return its version."""
        deadline = time.monotonic() + self.timeout_s
        while not self.process or self.process.status() is None:
            try:
                return await self.ask_version()
            except ReplicaFailed as error:
                if time.monotonic() > deadline or not (self.process or self.setup.is_restart):
                    remedy = (
                        f"Raise rollout.timeout_s, or see {self.process.log}" if self.process else "Check rollout.urls"
                    )
                    raise RunError(f"{error} {remedy}.") from None
            await asyncio.sleep(0.2)
        raise RunError(f"{self.package} exited as it started. {await self.log_excerpt()}")

    async def _watched(self, request: Awaitable[Generation]) -> Generation:
        if not self._running:
            self._heard = time.monotonic()
        self._running.add(call := asyncio.ensure_future(request))
        call.add_done_callback(self._running.discard)
        generation = await call
        self._heard = time.monotonic()
        return generation

    async def _watch(self) -> None:
        """Fail the client if the server exits or stalls. Answers can be long, so a silent one is asked for progress."""
        seen = None
        patience = self.stall_timeout_s
        while not self.process or self.process.status() is None:
            if await self.client.has_stopped_listening():
                return self.client.fail("has stopped listening")
            if self._running and time.monotonic() - self._heard > patience / 4:
                with suppress(RunError, TimeoutError):
                    if seen != (seen := await asyncio.wait_for(self.progress(), patience / 2)):
                        self._heard = time.monotonic()
                if self._running and time.monotonic() - self._heard > patience:
                    return self.client.fail(f"has made no progress for rollout.stall_timeout_s={patience}")
            await asyncio.sleep(min(patience / 8, 1))
        self.client.fail(f"has exited with status {self.process.status()}")

    @abstractmethod
    def command(self, port: int, key: str, scratch: Path) -> tuple[list[str], dict[str, str]]:
        """Return Python's arguments and environment variables. Keep the key out of the arguments, which all can see."""

    @abstractmethod
    async def ask_version(self) -> str:
        """Return the server's version, and raise ReplicaFailed until it is ready."""

    @abstractmethod
    async def progress(self) -> Any:
        """Return a value that keeps changing while the server computes."""
