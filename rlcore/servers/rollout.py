"""A replica that is a server: it samples, pauses and sleeps, and is given weights."""

import asyncio
import math
import secrets
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

from rlcore.contracts import Bucket, Metrics, RolloutCapability, RolloutSetup
from rlcore.episodes import Generation, Request
from rlcore.errors import RunError, UsageError
from rlcore.model.vision import ServedImages
from rlcore.servers.supervision import SupervisedServer
from rlcore.servers.transports import Message, checked, flatten, pump, remove_files, through_files, through_memory

MOST_KEPT_IDS = 4096  # engines return kept ids only under a top-k, so top-p alone gets this one


@dataclass
class ServerRollout(SupervisedServer):
    """A plugin adds its engine's flags and routes: the abstract methods here, and those of SupervisedServer."""

    supports = frozenset(
        {RolloutCapability.KEPT_IDS, RolloutCapability.LORA, RolloutCapability.EXPERTS, RolloutCapability.SERVER}
    )

    def __init_subclass__(cls) -> None:
        # A subclass that lists its capabilities anew is a server all the same.
        if not isinstance(cls.supports, property):
            cls.supports = frozenset({*cls.supports, RolloutCapability.SERVER})

    async def start(self, setup: RolloutSetup) -> None:
        self.adapter, self.images = "", ServedImages(setup.model.vision)
        self._version, self._is_stale, self._is_updating = 0, setup.synced, False
        self._open = asyncio.Event()
        self._open.set()
        await super().start(setup)

    async def generate(self, request: Request) -> Generation:
        while not self._open.is_set():
            await self._open.wait()
        if self._is_stale:
            raise RunError("The server has not got the policy's weights. Update them after it starts or sleeps.")
        version = self._version
        generation = await self._watched(self.request_tokens(request))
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

    async def close(self) -> None:
        if self.urls and hasattr(self, "client"):  # the server goes on, and another run may attach to it
            self.client.timeout_s = 10
            with suppress(RunError, UsageError):
                if self._is_updating:
                    await self.close_update()
                if self.adapter:
                    await self.load_adapter("", "")
        await super().close()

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

    @abstractmethod
    async def request_tokens(self, request: Request) -> Generation:
        """With `adapter`, if there is one. The versions are filled in later."""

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
