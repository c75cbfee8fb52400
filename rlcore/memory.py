"""What a model takes on a device, from its config alone, and what to change when memory runs out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rlcore.errors import RunError

Parts = dict[str, float]  # bytes, by what they hold

_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16384  # a micro-batch; more would be no faster


class OutOfMemory(RunError, torch.OutOfMemoryError):
    pass


@dataclass(frozen=True)
class Widths:
    """A model's values for each token."""

    layers: int
    hidden: int
    queries: int  # of all heads, as are the next three
    keys: int
    values: int
    outputs: int
    inner: int  # of the feed-forward layer, or of the experts that a token goes to
    vocabulary: int

    @classmethod
    def of(cls, model_config: Any) -> "Widths":
        config = model_config.get_text_config()

        def get(*names: str) -> int:
            found = (max(v) if isinstance(v, list) else v for name in names if (v := getattr(config, name, None)))
            return next(found, 0)

        hidden, heads = get("hidden_size"), get("num_attention_heads") or 1
        key = get("qk_rope_head_dim") + get("qk_nope_head_dim") or get("head_dim") or hidden // heads
        value, key_heads = get("v_head_dim") or key, get("num_key_value_heads") or heads
        inner = get("intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        if chosen := get("num_experts_per_tok"):
            inner = (chosen + 1) * ((get("moe_intermediate_size") or inner) + hidden)
        attention = heads * key, key_heads * key, key_heads * value, heads * value
        return cls(get("num_hidden_layers") or 1, hidden, *attention, inner, get("vocab_size"))

    @property
    def cached(self) -> int:
        return self.layers * (self.keys + self.values)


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
