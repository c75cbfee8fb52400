"""The native rollout's async interface. The model runs on its own thread, so the event loop stays free."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rlcore import Generation, Request, RunError, UsageError
from rlcore.config import Count, Fraction
from rlcore.contracts import Bucket, DeviceCapability, Metrics, Need, RolloutCapability, RolloutSetup, supports
from rlcore.model import Widths
from rlcore.runtime import compile_over_rows, may_compile, taking_turns
from rlcore_fsdp.engine import FsdpEngine
from rlcore_fsdp.joined import place_side_by_side
from rlcore_fsdp.loading import Loader
from rlcore_fsdp.native import sampling
from rlcore_fsdp.native.cache import PAGE, Cache, pages_for
from rlcore_fsdp.native.padded import PaddedScheduler
from rlcore_fsdp.native.resting import RestingWeights
from rlcore_fsdp.native.runner import Decoder, TorchRunner
from rlcore_fsdp.native.scheduler import Scheduler
from rlcore_fsdp.native.sequence import Sequence
from rlcore_fsdp.probe import describe_path, probe
from rlcore_fsdp.recurrent.choosing import kernels_are_right
from rlcore_fsdp.transformer import Transformer


@dataclass
class NativeRollout:
    """Samples in the worker's own process, with continuous batching, a paged KV cache and a prefix cache."""

    max_sequences: Count = 512  # The largest number of sequences that are decoded at once.
    # The largest fraction of the device's free memory that the KV cache and recurrent states may take.
    memory_fraction: Fraction = 0.7
    max_cache_tokens: Count | None = None  # The size of the KV cache in tokens. It overrides `memory_fraction`.
    # Run the layers on Triton kernels, or else through torch.compile, on devices that support it.
    compile: bool = True
    cuda_graphs: bool = True  # Capture decoding in CUDA graphs. Ignored on a CPU.
    prefix_cache: bool = True  # Reuse the KV cache of earlier turns and of shared prefixes.
    # `auto` keeps keys and values in the compute dtype. `fp8` takes a byte each, and turns on importance correction.
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"

    supports = frozenset(
        {
            RolloutCapability.EMBEDDED,
            RolloutCapability.KEPT_IDS,
            RolloutCapability.LORA,
            RolloutCapability.LORA_EXPERTS,
            RolloutCapability.LORA_VOCABULARY,
            RolloutCapability.PREFIX_CACHE,
            RolloutCapability.QUANTIZATION,
            RolloutCapability.MEDIA,
            RolloutCapability.VIDEO,
        }
    )

    @property
    def needs(self) -> set[Need]:
        """An FP8 KV cache rounds more coarsely than the trainer, so its samples are slightly off-policy."""
        return {Need.CORRECTION} if self._is_fp8 else set()

    @property
    def _is_fp8(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    async def start(self, setup: RolloutSetup) -> None:
        """Start the model's thread, and either share the engine's weights or load a copy."""
        self._setup = setup
        self._version = 0
        self._prompt_tokens = 0
        self._is_stale = False
        self._loop = asyncio.get_running_loop()
        self._answers: dict[Sequence, asyncio.Future[Generation]] = {}
        self._arriving: list[Sequence] = []
        self._inbox: deque[list[Sequence]] = deque()
        self._open = asyncio.Event()
        self._interrupted = threading.Event()
        self._failure: BaseException | None = None
        self._open.set()
        self._thread = ThreadPoolExecutor(1, "rlcore-rollout", initializer=setup.device.activate)
        await self._on_thread(self._load)

    async def generate(self, request: Request) -> Generation:
        """Queue a request for the scheduler and wait for its generation. While paused, it waits for `resume`."""
        while not self._open.is_set():
            await self._open.wait()
        self._check(request)
        self._prompt_tokens += len(request.token_ids)
        sequence = Sequence(request, self._setup.model.tokenizer, self._version)
        self._answers[sequence] = answer = self._loop.create_future()
        self._arriving.append(sequence)
        if len(self._arriving) == 1:
            self._loop.call_soon(self._submit)  # Submit later, so that requests made together are batched together.
        try:
            return await answer
        finally:
            sequence.done = True  # This also ends a cancelled request.
            del self._answers[sequence]

    async def update_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Copy the new weights in place, unless they are the engine's own tensors."""
        if not self._shares_weights:
            await self.wake()
            await self._on_thread(self._transformer.names.refill, self._transformer.model, buckets)
        await self.drop_prefixes()
        self._is_stale = False
        self._version = version

    async def drop_prefixes(self) -> None:
        """Empty the prefix cache."""
        await self._on_thread(self._scheduler.drop_prefixes)

    async def counters(self) -> Metrics:
        """Return the number of tokens in all requests so far, and of those that came from the cache."""
        return {"prompt_tokens": self._prompt_tokens, "cached_tokens": self._scheduler.cached_tokens}

    async def pause(self) -> None:
        """Abort the running and queued requests, and hold back new ones."""
        self._open.clear()
        self._interrupted.set()
        self._submit()
        await self._on_thread(self._interrupted.clear)

    async def resume(self) -> None:
        """Let held requests through to the scheduler."""
        self._open.set()

    async def sleep(self) -> None:
        """Free the KV cache, and the rollout's own copy of the weights if a sync will bring them back."""
        await self._on_thread(self._scheduler.release_memory)
        if self._resting:
            self._is_stale = True
            await self._on_thread(self._resting.free)

    async def wake(self) -> None:
        """Allocate any weights that were freed. The KV cache grows again with the first requests."""
        if self._resting and self._resting.are_freed:
            await self._on_thread(self._resting.allocate)
            await self._on_thread(self._scheduler.weights_moved)

    async def close(self) -> None:
        """Abort all requests, stop the thread and drop the model."""
        if hasattr(self, "_thread"):
            await self.pause()
            self._thread.shutdown()
            for name in ("_thread", "_scheduler", "_transformer", "_resting", "_setup"):
                vars(self).pop(name, None)

    def state(self) -> Any:
        """Return the KV cache's size. It decides which sequences are decoded together, and so affects rounding."""
        sizing: list[Any] = [self.memory_fraction, self.max_cache_tokens, self._setup.device.memory()[1]]
        if self._is_fp8:  # Its pages are smaller, so their number does not carry over to or from `auto`.
            sizing.append(self.kv_cache_dtype)
        return {"sizing": sizing, "pages": self._scheduler.page_budget}

    def restore(self, state: Any) -> None:
        """Take the saved size of the KV cache, if the options and the device's total memory are unchanged."""
        if state["pages"] and state["sizing"] == self.state()["sizing"]:
            self._scheduler.page_budget = state["pages"]

    def _load(self) -> None:
        setup = self._setup
        device = setup.device
        engine = setup.engine
        if isinstance(engine, FsdpEngine) and not engine.is_sharded and engine.transformer.dtype == setup.dtype:
            self._transformer = engine.transformer
            self._shares_weights = True
        else:
            model = setup.model
            loader = Loader(model.settings, device.activate(), setup.dtype, initial_adapter=model.initial_adapter)
            self._transformer = Transformer(loader, device, setup.dtype)
            for parameter in loader.model.requires_grad_(False).parameters():
                loader.fill(parameter)
            self._shares_weights = False
            probe(self._transformer, quiet=isinstance(engine, FsdpEngine))
        self._scheduler = self._new_scheduler(self._transformer)
        may_free = setup.sleeps and setup.synced and not self._shares_weights
        self._resting = RestingWeights(self._transformer) if may_free else None

    def _new_scheduler(self, transformer: Transformer) -> Scheduler | PaddedScheduler:
        if not transformer.packs:
            if self._is_fp8:
                raise UsageError(
                    f"rollout.kv_cache_dtype=fp8 needs the paged KV cache. {describe_path(transformer)} "
                    "Set rollout.kv_cache_dtype=auto."
                )
            page_bytes = Widths.of(transformer.config).cache_bytes(PAGE, transformer.dtype.itemsize)
            pages = self._page_budget(2 * page_bytes or 1)  # transformers copies its KV cache as it grows.
            return PaddedScheduler(transformer, self.max_sequences, pages, self._interrupted)
        device = self._setup.device
        cache = Cache(transformer, self._is_fp8, defers_updates=supports(device, DeviceCapability.TRITON))
        compiled = self.compile and may_compile(device)
        if compiled:
            transformer.use_triton_layers(device, are_loaded=True)
            place_side_by_side(set(transformer.layers.modules).difference(transformer.layers.on_triton))
        prefill = TorchRunner(transformer, cache, compiled)
        decode: Decoder = prefill
        chooser: sampling.Chooser = sampling.choose
        if supports(device, DeviceCapability.TRITON):
            from rlcore_fsdp.native.triton_decoder import TritonDecoder, require_fp8
            from rlcore_fsdp.native.triton_sampling import choose
            from rlcore_fsdp.recurrent.triton_ops import TritonCachedRecurrence
            from rlcore_fsdp.triton_attention import TritonAttention
            from rlcore_fsdp.triton_launch import rehearsing

            if self._is_fp8:
                require_fp8(transformer.device)
            prefill = TorchRunner(transformer, cache, compiled, TritonAttention)
            if kernels_are_right(transformer.needs, device, transformer.dtype):
                prefill.recurrence = TritonCachedRecurrence
            graphs = self.cuda_graphs and supports(device, DeviceCapability.CUDA_GRAPHS)
            graphs = graphs and transformer.layers.are_static(compiled)
            decode = decoder = TritonDecoder(transformer, cache, self.max_sequences, compiled, graphs)
            if compiled and transformer.layers.are_all_on_triton:
                with rehearsing(device):
                    decoder.rehearse()
                    logits = torch.empty(2, len(transformer.head.weight), device=transformer.device)
                    choose(logits, logits.new_empty(2, 3, dtype=torch.float64))
            chooser = choose
        elif compiled:
            chooser = compile_over_rows(chooser)
        pages = self._page_budget(cache.page_bytes)
        return Scheduler(transformer, cache, prefill, decode, pages, self.max_sequences, chooser, self.prefix_cache)

    def _page_budget(self, page_bytes: float) -> int:
        if self.max_cache_tokens:
            return pages_for(self.max_cache_tokens)
        free = self._setup.device.memory()[0] // (2 if self._setup.overlaps else 1)  # Training needs the other half.
        return int(self.memory_fraction * free / page_bytes)

    def _check(self, request: Request) -> None:
        if self._failure:
            raise self._failure
        if self._is_stale:
            raise RunError("The rollout freed its weights when it slept. Update them before the next request.")
        ids = request.token_ids
        vocabulary = self._transformer.config.vocab_size
        if not len(ids) or request.sampling.max_new_tokens < 1:
            raise RunError("A request needs a token to start from, and max_new_tokens of 1 or more.")
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise RunError(f"A prompt has a token id outside the model's {vocabulary}. Use the model's own tokenizer.")
        if request.media and not (self._transformer.encoder and request.media[-1].end <= len(ids)):
            raise RunError("A request with images needs a vision-language model, and all of each image's tokens.")

    def _submit(self) -> None:
        if self._arriving:
            self._inbox.append(self._arriving)
            self._arriving = []
            self._thread.submit(self._work)

    @torch.no_grad()
    def _work(self) -> None:
        scheduler = self._scheduler
        # The engine may score tokens meanwhile, and a pass changes the hooks and settings of a model that they share.
        turn = taking_turns if self._shares_weights or may_compile(self._setup.device) else nullcontext
        try:
            while not self._failure and (self._inbox or scheduler.busy):
                while self._inbox:
                    scheduler.add(self._inbox.popleft())
                with turn():
                    ended = scheduler.abort() if self._interrupted.is_set() else scheduler.step()
                if ended:
                    self._loop.call_soon_threadsafe(self._answer, ended)
        except BaseException as error:
            self._failure = error
        if self._failure:
            self._loop.call_soon_threadsafe(self._fail, self._failure)

    def _answer(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if (answer := self._answers.get(sequence)) and not answer.done():
                answer.set_result(sequence.output)

    def _fail(self, error: BaseException) -> None:
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(error)

    async def _on_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function, *args))
