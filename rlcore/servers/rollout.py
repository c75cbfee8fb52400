"""A replica that is a server: started or attached, watched, and given weights. A plugin adds its engine's routes."""

import asyncio
import math
import os
import secrets
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rlcore.collectives import LOOPBACK, loopback_settings, reserved_port
from rlcore.config import Config
from rlcore.contracts import Bucket, Metrics, RolloutSetup, supports
from rlcore.episodes import Generation, Request
from rlcore.errors import ReplicaFailed, RunError, UsageError
from rlcore.inside import weight_receiver
from rlcore.launchers.torchrun import world_size
from rlcore.model import Model
from rlcore.servers.client import Client
from rlcore.servers.options import ServerOptions
from rlcore.servers.process import ServerProcess, installed_version
from rlcore.transports import Message, checked, flatten, pump, remove_files, through_files, through_memory

MOST_KEPT_IDS = 4096  # engines return kept ids only under a top-k, so top-p alone gets this one


@dataclass
class ServerRollout(ServerOptions, ABC):
    """Every worker of a replica has one. The first on each machine runs a process, and the very first talks to it."""

    inside: ClassVar[Path]  # a folder of modules that the server can import, as it can weight_receiver
    supports = frozenset({"kept_ids", "lora", "experts"})

    def prepare(self, config: Config, model: Model, training: bool) -> None:
        """Refuses what cannot work, before any model loads."""
        if self.urls and not training:
            raise UsageError("The servers in rollout.urls may hold other weights than model.path. Unset that key.")
        if training and getattr(model.config, "quantization_config", None) and not config.model.lora_rank:
            raise UsageError("model.path is quantised, so a server could not take the weights. Give a bf16 copy.")
        shares_devices = config.rollout.colocate
        if self.weight_transport == "ipc" and not shares_devices:
            raise UsageError("rollout.weight_transport=ipc needs the policy's own devices. Set it to auto.")
        if self.weight_transport == "collective" and shares_devices and config.names["device"] != "cpu":
            raise UsageError("A collective cannot join a device to itself. Set rollout.weight_transport=auto.")
        if self.urls and not config.rollout.colocate:
            raise UsageError("The servers in rollout.urls need no workers. Unset rollout.colocate and rollout.workers.")
        policy = getattr(config.components.launcher, "workers", world_size())
        if not self.urls and (workers := config.rollout.workers or policy) % self.ranks:
            raise UsageError(
                f"A replica takes {self.ranks} workers, by rollout.tensor_parallel_size and data_parallel_size, and "
                f"the rollout has {workers}. Give it a multiple, with launcher=ray or under torchrun."
            )
        if not self.urls and config.names["launcher"] == "inline":  # or else this machine may lack the engine
            self.check_installation()

    async def start(self, setup: RolloutSetup) -> None:
        self.setup, self.adapter, self._stack = setup, "", AsyncExitStack()
        self.process: ServerProcess | None = None
        self._version, self._is_stale, self._is_updating, self._heard = 0, setup.synced, False, time.monotonic()
        self._running: set[asyncio.Future[Any]] = set()
        self._open = asyncio.Event()
        self._open.set()
        self.folder = setup.folder or Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rlcore-")))
        if self.urls:
            url, key = self.urls[setup.replica], os.environ.get(self.key_variable, "")
        elif setup.places[setup.rank].host in [place.host for place in setup.places[: setup.rank]]:
            return
        else:
            url, key = await self._launch()
        if setup.rank == 0:
            self.client = Client(url, key, self.timeout_s)
            self._stack.push_async_callback(self.client.close)
            self.check_version(await self._await_server(), url)
            self._stack.callback(asyncio.create_task(self._watch()).cancel)

    async def generate(self, request: Request) -> Generation:
        while not self._open.is_set():
            await self._open.wait()
        if self._is_stale:
            raise RunError("The server has not got the policy's weights. Update them after it starts or sleeps.")
        self._heard, version = self._heard if self._running else time.monotonic(), self._version
        self._running.add(call := asyncio.ensure_future(self.request_tokens(request)))
        call.add_done_callback(self._running.discard)
        generation, self._heard = await call, time.monotonic()
        count, sampling = len(generation.token_ids), request.sampling
        kept = len(generation.kept_ids or ()) if sampling.return_kept_ids else count
        if not count == kept == sum(value is not None and -math.inf < value < 0.01 for value in generation.logprobs):
            raise RunError(f"{self.client.url} gave tokens without finite log-probabilities. Try a lower optim.lr.")
        generation.versions = [version] * count
        return generation

    async def update_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """From this process alone. A run goes through the three steps below, with all of the policy's workers."""
        setup, size, folder = self.setup, self.bucket_mib * 2**20, self.folder / "weights"
        tensors = checked(flatten(buckets), setup.model)
        if self.transport(True, self.has_adapters) == "ipc" and self.ranks == 1:
            sender = through_memory(tensors, size, setup.device, sends=True)
        else:
            remove_files(folder)
            sender = through_files(tensors, size, setup.model, folder)
        with closing(sender):
            await self.begin_update()
            await pump(lambda: asyncio.to_thread(lambda: [next(sender)]), lambda messages: self.receive(messages[0]))
            await self.end_update(version)

    async def begin_update(self) -> None:
        self._is_stale = True
        if self._is_updating:  # one that broke off, whose tensors a loader would count twice
            self._is_updating = False
            with suppress(RunError):
                await self.close_update()
        await self.abort_all()  # cancelled requests can linger, and would keep the cache from being dropped

    async def receive(self, message: Message) -> None:
        if "folder" not in message:
            if not self._is_updating:
                await self.open_update()
                self._is_updating = True
            await self.forward(message)
        elif self.has_adapters:  # under a new name, so that nothing cached for the old one can be taken for it
            await self.load_adapter(name := f"policy-{secrets.token_hex(4)}", message["folder"])
            self.adapter = name
        else:
            await self.load_folder(message["folder"])

    async def end_update(self, version: int) -> None:
        if self._is_updating:
            self._is_updating = False
            await self.close_update()
        if self.sleeps:
            await self.restore_memory(cache=True)
        await self.drop_cache(version)
        self._version, self._is_stale = version, False

    async def pause(self) -> None:
        self._open.clear()
        while self._running:  # a request that is still on its way escapes an abort
            await self.abort_all()
            await asyncio.sleep(0.05)

    async def resume(self) -> None:
        self._open.set()

    async def sleep(self) -> None:
        if self.sleeps:
            self._is_stale = self.setup.synced
            await self.abort_all()
            await self.release_memory(keep_weights=not self.starts_empty)

    async def wake(self) -> None:
        if self.sleeps:  # the cache comes last, which leaves an update room for its buffers
            await self.restore_memory(cache=not self._is_stale)

    async def log_excerpt(self) -> str:
        return f"From {self.process.log}:\n{self.process.excerpt()}" if self.process else ""

    async def close(self) -> None:
        if not hasattr(self, "_stack"):
            return
        if self.urls and hasattr(self, "client"):  # the server goes on, and another run may attach to it
            self.client.timeout_s = 10
            with suppress(RunError, UsageError):
                if self._is_updating:
                    await self.close_update()
                if self.adapter:
                    await self.load_adapter("", "")
        await self._stack.aclose()

    @property
    def has_adapters(self) -> bool:
        return self.setup.synced and bool(self.setup.model.settings.lora_rank)

    @property
    def sleeps(self) -> bool:
        return self.setup.sleeps and not self.urls

    @property
    def starts_empty(self) -> bool:
        """On dummy weights, so that a sync that does nothing shows, and a sleep need keep no copy."""
        return self.setup.synced and self.transport(True, self.has_adapters) != "files"

    @property
    def share_of_memory(self) -> float:
        return self.memory_fraction or (0.7 if self.sleeps else 0.4 if self.setup.overlaps else 0.9)

    @property
    def machines(self) -> list[str]:
        """Of this replica."""
        return list(dict.fromkeys(place.host for place in self.setup.places))

    def flags(self, settings: Mapping[str, Any]) -> list[str]:
        return super().flags({**settings, **self._device_settings()[0]})

    def _device_settings(self) -> tuple[dict[str, Any], dict[str, str]]:
        device: Any = self.setup.device if hasattr(self, "setup") else None
        return device.server_settings(self.package) if supports(device, "backends") else ({}, {})

    def check_installation(self) -> None:
        self.check_version(installed_version(self.interpreter, self.package), self.interpreter)

    async def _launch(self) -> tuple[str, str]:
        await asyncio.to_thread(self.check_installation)
        setup, key = self.setup, secrets.token_hex(32)
        own, port = setup.places[setup.rank], self._stack.enter_context(reserved_port(LOOPBACK))
        machine = f"_machine_{self.machines.index(own.host)}" if setup.rank else ""
        self.process = process = ServerProcess(self.folder / f"replica_{setup.replica}{machine}.log")
        self._stack.push_async_callback(asyncio.to_thread, process.stop)
        arguments, settings = self.command(port, key, process.scratch)
        settings |= self._device_settings()[1]
        settings |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        settings |= loopback_settings() if own.host == LOOPBACK else {}
        if variable := setup.device.visible_devices_variable:
            settings[variable] = ",".join(place.device for place in setup.places if place.host == own.host)
        process.start(self.interpreter, arguments, settings, [self.inside, Path(weight_receiver.__file__).parent])
        return f"http://{LOOPBACK}:{port}", key

    async def _await_server(self) -> str:
        """Its version."""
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

    async def _watch(self) -> None:
        """A long answer is no stall, so a silent server is asked whether it is making progress."""
        seen, patience = None, self.stall_timeout_s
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
        """Python's arguments, and environment variables. The key must not be among the arguments, which all can see."""

    @abstractmethod
    async def ask_version(self) -> str:
        """Raises ReplicaFailed until the server is ready."""

    @abstractmethod
    async def request_tokens(self, request: Request) -> Generation:
        """With `adapter`, if there is one. The versions are filled in later."""

    @abstractmethod
    async def progress(self) -> Any:
        """Something that changes as long as the server computes."""

    @abstractmethod
    async def counters(self) -> Metrics:
        """prompt_tokens, cached_tokens and preemptions, since the start."""

    @abstractmethod
    async def abort_all(self) -> None: ...

    @abstractmethod
    async def open_update(self) -> None: ...

    @abstractmethod
    async def forward(self, message: Message) -> None:
        """To a weight_receiver.Receiver in each rank, which then loads what that returns."""

    @abstractmethod
    async def close_update(self) -> None: ...

    @abstractmethod
    async def load_folder(self, folder: str) -> None: ...

    @abstractmethod
    async def load_adapter(self, name: str, folder: str) -> None:
        """In place of `adapter`. Without a name, it only unloads."""

    @abstractmethod
    async def drop_cache(self, version: int) -> None:
        """Also tells the server its version."""

    @abstractmethod
    async def release_memory(self, keep_weights: bool) -> None: ...

    @abstractmethod
    async def restore_memory(self, cache: bool) -> None:
        """That of the weights, and of the cache if asked. What is there already stays."""

    @abstractmethod
    async def profile(self, name: str | None) -> None:
        """Starts a trace in setup.traces whose files begin with `name`, or ends it."""
