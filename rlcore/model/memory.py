"""What a model takes on a device, from its config alone, and what to change when memory runs out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rlcore.errors import RunError
from rlcore.model.layer_shapes import LayerShape, layer_shapes

Parts = dict[str, float]  # bytes, by what they hold

_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16384  # a micro-batch; more would be no faster


class OutOfMemory(RunError, torch.OutOfMemoryError):
    pass


@dataclass(frozen=True)
class Widths:
    """A model's values for each token."""

    hidden: int
    vocabulary: int
    shapes: list[LayerShape]

    @classmethod
    def of(cls, model_config: Any) -> "Widths":
        config = model_config.get_text_config()
        return cls(getattr(config, "hidden_size", 1), getattr(config, "vocab_size", 1), layer_shapes(model_config))

    @property
    def layers(self) -> int:
        return len(self.shapes)

    def cache_bytes(self, tokens: float, itemsize: int) -> float:
        """Of a rollout's KV cache and recurrent state, for one prompt or one sample of that many tokens."""
        total = 0.0
        for layer in self.shapes:
            if layer.attends and not layer.shares_keys:
                total += min(tokens, layer.window or tokens) * (layer.keys + layer.values) * itemsize
            total += 4 * layer.state + layer.convolved * (layer.convolution_width - 1) * itemsize
        return total


@dataclass(frozen=True)
class Job:
    """What an engine is asked to estimate."""

    model: Any  # an rlcore.model.Model
    workers: int
    dtype: torch.dtype
    is_cpu: bool
    trains: bool
    free: float  # bytes on a device, before this model
    longest: int  # tokens of a sequence
    tokens: int  # of a mini-batch, with shared prompts counted once
    budget: int | None  # engine.max_tokens_per_micro_batch, unless that is auto


@dataclass(frozen=True)
class Estimate:
    """Of one device."""

    resident: Parts  # held throughout
    working: Parts  # and beside that, at the peak of a forward or backward pass


def token_budget(free_bytes: float, token_bytes: float, is_cpu: bool, steps: int = 1) -> int:
    """In `steps` from one power of two to the next, so that free memory seldom changes how a run is rounded.

    More steps leave less room for what the caller has not counted.
    """
    tokens = max(int(0.6 * free_bytes / token_bytes), 256)
    step = 2 ** int(math.log2(tokens)) // steps
    return min(tokens // step * step, _CPU_TOKENS if is_cpu else _ACCELERATOR_TOKENS)


@contextmanager
def explaining(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        cause = ". ".join(str(error).split(". ")[:3])
        raise OutOfMemory(
            f"Memory ran out {what}. {remedy} `rlcore check` finds a layout that fits.\n{cause}"
        ) from error
