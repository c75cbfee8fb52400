"""Runs the model on the tokens that the scheduler has chosen."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.attention import Softmax
from rlcore_fsdp.encoder import MediaInputs
from rlcore_fsdp.native.cache import Cache, Entry, Pool
from rlcore_fsdp.native.cached_pass import Block, forward, prefill
from rlcore_fsdp.native.paged_attention import PagedAttention
from rlcore_fsdp.native.sampling import Samples
from rlcore_fsdp.recurrent.plain import PlainCachedRecurrence
from rlcore_fsdp.transformer import Transformer


class Decoder(Protocol):
    """A decoder runs one decoding step, on blocks of at most `rows_per_block` samples."""

    rows_per_block: int

    def __call__(self, ids: Tensor, blocks: list[Block]) -> Tensor:
        """Return the hidden state of one new token for each span."""

    def drop_graphs(self) -> None:
        """Forget any CUDA graphs that it has captured."""


@dataclass
class TorchRunner:
    """Runs prefill on every device, and decoding on devices without Triton."""

    transformer: Transformer
    cache: Cache
    compiled: bool
    tree_attention: Any = None  # An attention class that prefills many prompts in one call.
    recurrence: Any = PlainCachedRecurrence  # This may also be TritonCachedRecurrence.

    rows_per_block = 16

    def __call__(self, ids: Tensor, blocks: list[Block]) -> Tensor:
        """Add the blocks' new tokens to the KV cache, and return their hidden states."""
        return forward(self.transformer, self.cache, ids, *self._plan(blocks), self.compiled)

    def prefill(self, ids: Tensor, blocks: list[Block], media: MediaInputs | None = None) -> None:
        """Add the blocks' new tokens to the KV cache, without finishing their hidden states."""
        prefill(self.transformer, self.cache, ids, *self._plan(blocks), self.compiled, media)

    def drop_graphs(self) -> None:
        """Do nothing, since it captures no CUDA graph."""

    def _plan(self, blocks: list[Block]) -> tuple[Tensor, "_TorchAccess"]:
        """Return the new tokens' positions for RoPE, and their access to the cache."""
        device = self.transformer.device
        runs = [(block, span) for block in blocks for span in block.spans]
        positions = [
            span.start + block.prompt.shift + np.arange(span.length - block.new, span.length) for block, span in runs
        ]
        access = _TorchAccess(
            {pool: PagedAttention(pool, blocks, device, self.tree_attention) for pool in self.cache.token_pools}
        )
        if self.transformer.needs.has_state:
            slots = self.cache.state_slots([span for _, span in runs])
            access.recurrence = self.recurrence(slots, np.array([block.new for block, _ in runs]), device)
        return to_device(np.concatenate(positions), device), access


@dataclass
class _TorchAccess:
    attentions: dict[Pool, PagedAttention]
    recurrence: Any = None

    def attend(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        return self.attentions[entry.pool](entry, queries, keys, values, softmax)

    def store(self, entry: Entry, keys: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        self.attentions[entry.pool].store(entry, keys, values, dtype)

    def convolve(self, entry: Entry, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.recurrence.convolve(*entry.tensors, inputs, weight)

    def scan(self, entry: Entry, *inputs: Tensor | None) -> Tensor:
        states, *deferred = entry.tensors
        if deferred:
            from rlcore_fsdp.recurrent.triton_ops import settle

            settle(states, deferred[0], self.recurrence.slots)
        return self.recurrence.scan(states, *inputs)


class PendingSamples:
    """Copies a step's samples to the CPU asynchronously. The next step can start from them before they arrive."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._host = [tensor.to("cpu", non_blocking=True) for tensor in (samples.ids, samples.logprobs)]
        self._arrived = None if samples.ids.is_cpu else torch.Event(samples.ids.device)
        if self._arrived:
            self._arrived.record()

    def continued(self, ids: list[int]) -> Tensor:
        """Return `ids` on the device, with each negative value ~row replaced by that row's sample."""
        if ids == list(range(~0, ~len(self._samples.ids), -1)):  # In most steps, the rows are unchanged.
            return self._samples.ids
        given = to_device(np.array(ids), self._samples.ids.device)
        return torch.where(given < 0, self._samples.ids[(~given).clamp(min=0)], given)

    def wait(self) -> tuple[list[int], list[float], dict[int, np.ndarray]]:
        """Wait for the copy, and return the token ids, their log-probabilities and the kept ids."""
        if self._arrived:
            self._arrived.synchronize()
        return self._host[0].tolist(), self._host[1].tolist(), self._samples.kept
