"""Estimates a model's device memory from its config alone, and explains out-of-memory errors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rlcore.errors import RunError
from rlcore.model.layer_shapes import LayerShape, layer_shapes

Parts = dict[str, float]  # This maps what the memory holds to its bytes.

# A larger micro-batch would be no faster.
_CPU_TOKENS = 2048
_ACCELERATOR_TOKENS = 16384
_SMALLEST_FAST_BATCH = 1024  # With fewer tokens, a GPU mostly waits, and recomputing larger micro-batches is faster.


class OutOfMemory(RunError, torch.OutOfMemoryError):
    """An out-of-memory error whose message says which settings to change."""


@dataclass(frozen=True)
class Widths:
    """The sizes from which a model's activation and KV cache memory follow."""

    hidden: int
    vocabulary: int
    shapes: list[LayerShape]

    @classmethod
    def of(cls, model_config: Any) -> "Widths":
        """Read the sizes from a transformers config."""
        config = model_config.get_text_config()
        return cls(getattr(config, "hidden_size", 1), getattr(config, "vocab_size", 1), layer_shapes(model_config))

    @property
    def layers(self) -> int:
        """The number of layers in the language model."""
        return len(self.shapes)

    def fp8_cache_bytes(self, tokens: float, itemsize: int, key_heads: int) -> float:
        """Return `cache_bytes` for an FP8 KV cache, in which recurrent state keeps its size.

        Keys and values take one byte for each element, and each KV head has two fp32 scales for each token.
        """
        total = self.cache_bytes(0, itemsize)
        for layer in self.shapes:
            if layer.attends and not layer.shares_keys:
                total += min(tokens, layer.window or tokens) * (layer.keys + layer.values + 8 * key_heads)
        return total

    def cache_bytes(self, tokens: float, itemsize: int) -> float:
        """Return the bytes of KV cache and recurrent state that a rollout needs for one sequence of that length."""
        total = 0.0
        for layer in self.shapes:
            if layer.attends and not layer.shares_keys:
                total += min(tokens, layer.window or tokens) * (layer.keys + layer.values) * itemsize
            total += 4 * layer.state + layer.convolved * (layer.convolution_width - 1) * itemsize
        return total


@dataclass(frozen=True)
class Job:
    """The model, devices and batch for which an engine is asked to estimate its memory."""

    model: Any  # This is an rlcore.model.Model.
    workers: int
    dtype: torch.dtype
    is_cpu: bool
    trains: bool
    free: float  # A device has this many free bytes before the model loads.
    longest: int  # The longest sequence has this many tokens.
    tokens: int  # A mini-batch has this many tokens, with shared prompts counted once.
    budget: int | None  # This is engine.max_tokens_per_micro_batch, or None if that is auto.
    repeated_tokens: int = 0  # An engine that shares no prompt computes this many tokens more.
    optimizer_bytes: float = 8  # The optimiser's state takes this many for each trained parameter, on average.
    quantization: str | None = None  # The format in which the frozen weights are kept.


@dataclass(frozen=True)
class Estimate:
    """The memory that a job needs on one device."""

    resident: Parts  # This is held throughout the run.
    working: Parts  # This is needed in addition, at the peak of a forward or backward pass.
    budget: int | None = None  # The tokens of a micro-batch, as the started engine would choose them.
    offloaded: float = 0  # The bytes that each worker keeps in its host's memory.


@dataclass(frozen=True)
class Budget:
    """The size of an `auto` micro-batch, and the sizes above which a backward pass recomputes."""

    tokens: int
    recomputes_above: float  # This counts one rank's tokens, after any split of the sequence between ranks.
    keeps_logits_up_to: int = 0  # A pass with at most this many tokens keeps its logits for the backward pass.


def recomputes_always(setting: bool | str, tokens_without: int) -> bool:
    """Return whether every micro-batch gets activation checkpointing, given how many tokens would fit without it."""
    return setting is True or (setting == "auto" and tokens_without < _SMALLEST_FAST_BATCH)


def tokens_that_fit(free_bytes: float, token_bytes: float) -> float:
    """Return how many tokens fit into the free memory, with a safety margin."""
    return 0.6 * free_bytes / token_bytes


def token_budget(free_bytes: float, token_bytes: float, is_cpu: bool, steps: int = 1, most: int = 0) -> int:
    """Return how many tokens of a micro-batch fit into the free memory.

    The result is rounded down to one of `steps` values between two powers of two, so that a change in free memory
    seldom changes a run's floating-point rounding. More steps leave less room for what the caller has not counted.
    `most` replaces the usual limit, beyond which a larger micro-batch is no faster.
    """
    tokens = max(int(tokens_that_fit(free_bytes, token_bytes)), 256)
    step = 2 ** int(math.log2(tokens)) // steps
    return min(tokens // step * step, most or (_CPU_TOKENS if is_cpu else _ACCELERATOR_TOKENS))


@contextmanager
def explaining(what: str, remedy: str) -> Iterator[None]:
    """Turn an out-of-memory error into an OutOfMemory that says `what` was running and gives the `remedy`."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        cause = ". ".join(str(error).split(". ")[:3])
        raise OutOfMemory(
            f"Memory ran out {what}. {remedy} `rlcore check` finds a layout that fits.\n{cause}"
        ) from error
