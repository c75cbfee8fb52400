"""Runs a forward pass over new tokens, with custom ops through which compiled layers reach the KV cache.

Layers are told apart by the order of their calls, since an index would compile each one anew.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rlcore_fsdp.attention import Softmax
from rlcore_fsdp.encoder import MediaInputs
from rlcore_fsdp.native.cache import Cache, Entry, Span
from rlcore_fsdp.packing import Ints
from rlcore_fsdp.transformer import Transformer

_current = threading.local()


@dataclass
class Block:
    """A block is spans with a common prompt. The pass computes the last `new` tokens of each span."""

    prompt: Span
    spans: list[Span]
    new: int
    ahead: Ints | None = None  # This is Tree.ahead for the new tokens of a single span.


class CacheAccess(Protocol):
    """Computes a layer's new tokens from its entry, and stores them there. Heads are [tokens, heads, size]."""

    def attend(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        """Attend to the cached and the new tokens, and cache the new keys and values."""

    def convolve(self, entry: Entry, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve the new inputs after the cached ones, and cache the latest."""

    def scan(self, entry: Entry, *inputs: Tensor | None) -> Tensor:
        """Advance the cached recurrent state. The inputs are those of Recurrence.scan."""


class PrefillAccess(CacheAccess, Protocol):
    """A prefill can also store keys and values that none of its own tokens needs to attend to."""

    def store(self, entry: Entry, keys: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        """Cache the new keys and values, as `attend` would for queries of this dtype."""


class _AllCached(Exception):
    """Ends a forward pass whose output nothing reads, once its last layer has written to the cache."""


def forward(
    transformer: Transformer,
    cache: Cache,
    ids: Tensor,
    positions: Tensor,
    access: CacheAccess,
    compiled: bool,
    media: MediaInputs | None = None,
) -> Tensor:
    """Return the hidden states of the new tokens, and add those tokens to the cache."""
    _current.access = access
    _current.attentions = iter(cache.attentions)
    _current.convolutions = iter(cache.convolutions)
    _current.scans = iter(cache.scans)
    try:
        return transformer.packed(ids, positions, lambda window: _Operators(), _Operators(), compiled, media=media)
    finally:
        vars(_current).clear()


def prefill(
    transformer: Transformer,
    cache: Cache,
    ids: Tensor,
    positions: Tensor,
    access: PrefillAccess,
    compiled: bool,
    media: MediaInputs | None = None,
) -> None:
    """Add the new tokens to the cache, and skip what only their output needs: the last layer's attention and MLP."""
    calls = len(cache.attentions) + len(cache.convolutions) + len(cache.scans)
    with suppress(_AllCached):
        forward(transformer, cache, ids, positions, _Stopping(access, calls), compiled, media)


@dataclass
class _Stopping:
    """Raises after a number of calls. That ends a compiled layer too, which therefore needs no second variant."""

    access: PrefillAccess
    calls_left: int

    def attend(self, entry: Entry, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        if self.calls_left == 1:
            self.access.store(entry, keys, values, queries.dtype)
            raise _AllCached
        return self._counted(self.access.attend(entry, queries, keys, values, softmax))

    def convolve(self, entry: Entry, inputs: Tensor, weight: Tensor) -> Tensor:
        return self._counted(self.access.convolve(entry, inputs, weight))

    def scan(self, entry: Entry, *inputs: Tensor | None) -> Tensor:
        return self._counted(self.access.scan(entry, *inputs))

    def _counted(self, output: Tensor) -> Tensor:
        self.calls_left -= 1
        if not self.calls_left:
            raise _AllCached
        return output


class _Operators:
    """Serves as both an Attention and a Recurrence, by calling the custom ops below."""

    compiles = True

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (queries, keys, values))
        return _attend(q, k, v, *softmax)[None]

    def by_token(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        return _current.access.attend(next(_current.attentions), queries, keys, values, softmax)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return _convolve(inputs, weight)

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
        return _scan(queries, keys, values, log_decays, betas)


@torch.library.custom_op("rlcore_fsdp::paged_attention", mutates_args=())
def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
    return _current.access.attend(next(_current.attentions), queries, keys, values, Softmax(scale, cap, sinks))


@_attend.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, scale: float, cap: float, sinks: Tensor | None) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])


@torch.library.custom_op("rlcore_fsdp::cached_convolution", mutates_args=())
def _convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    return _current.access.convolve(next(_current.convolutions), inputs, weight).contiguous()


@_convolve.register_fake
def _(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


@torch.library.custom_op("rlcore_fsdp::cached_scan", mutates_args=())
def _scan(queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
    return _current.access.scan(next(_current.scans), queries, keys, values, log_decays, betas).contiguous()


@_scan.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
    return values.new_empty(values.shape)
