"""Registers rlcore's attention with transformers' attention interface.

A model asks for a mask for each kind of layer, and hands it to its attention function. Our "mask" is
the attention itself: a callable that knows how the one row of tokens is laid out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "rlcore"
_SCORES_AT_ONCE = 2**26  # Unfused attention holds at most this many scores in memory.


@dataclass(frozen=True)
class Window:
    """A window limits the tokens that a layer attends to. By default, a token sees itself and all earlier ones."""

    size: int = 0  # The size of a sliding window in tokens, or 0 for no limit.
    is_chunk: bool = False  # With chunked attention, a token sees only its own chunk of that size.
    whole_images: bool = False  # An image's tokens also attend to the later tokens of that image.

    def earliest(self, positions: np.ndarray) -> np.ndarray:
        """Return the first position that each of these positions attends to."""
        if not self.size:
            return np.zeros_like(positions)
        if self.is_chunk:
            return positions // self.size * self.size
        return np.maximum(positions - self.size + 1, 0)


class Softmax(NamedTuple):
    """These settings turn a layer's products of queries and keys into attention weights."""

    scale: float
    cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is no cap
    # An attention sink is one more score for each head, which takes weight and has no value.
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether there is neither a soft cap nor an attention sink."""
        return not self.cap and self.sinks is None


# Maps queries, keys and values, each [1, heads, tokens, size], to an output of [1, tokens, heads, size].
Attention = Callable[[Tensor, Tensor, Tensor, Softmax], Tensor]
Layout = Callable[[Window], Attention]

# These arguments do not change the result. Any other is refused, because it would be dropped silently.
_HARMLESS = {
    "dropout",
    "sliding_window",
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
}
_layout: ContextVar[Layout] = ContextVar("layout")


class Unpackable(Exception):
    """A model cannot take several sequences in one row. The message gives the reason."""


@contextmanager
def laid_out(layout: Layout) -> Iterator[None]:
    """Make the forward passes inside this context get their attention from `layout`."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def attend_by_token(attention: Attention, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
    """Attend for contiguous heads of [tokens, heads, size]. An attention's `by_token` method spares the transposes."""
    if hasattr(attention, "by_token"):
        return attention.by_token(queries, keys, values, softmax)
    q, k, v = (heads.transpose(0, 1)[None] for heads in (queries, keys, values))
    return attention(q, k, v, softmax).squeeze(0).contiguous()


def masked_attention(queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax, visible: Tensor) -> Tensor:
    """Compute attention in plain torch, under the boolean mask `visible` of shape [queries, keys]."""
    _, heads, tokens, size = queries.shape
    if not softmax.is_plain:
        step = max(_SCORES_AT_ONCE // (heads * keys.shape[2]), 1)
        pieces = zip(queries.split(step, 2), visible.split(step), strict=True)
        return torch.cat([_unfused_attention(piece, keys, values, softmax, mask) for piece, mask in pieces], 1)
    # No fused kernel takes both grouped-query attention and a mask, so a group's heads are passed as more queries.
    folded = queries.reshape(1, keys.shape[1], -1, size)
    visible = visible.repeat(heads // keys.shape[1], 1)
    out = F.scaled_dot_product_attention(folded, keys, values, visible, scale=softmax.scale)
    return out.reshape(1, heads, tokens, -1).transpose(1, 2)


def _unfused_attention(queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax, visible: Tensor) -> Tensor:
    """Compute the scores explicitly, since torch's fused attention has neither soft caps nor sinks."""
    _, heads, tokens, size = queries.shape
    folded = queries.reshape(keys.shape[1], -1, size)
    scores = (folded.float() @ keys[0].float().mT).view(heads, tokens, -1) * softmax.scale
    if softmax.cap:
        scores = softmax.cap * (scores / softmax.cap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    if softmax.sinks is not None:
        scores = torch.cat([scores, softmax.sinks.float()[:, None, None].expand(-1, tokens, 1)], 2)
    weights = scores.softmax(2)[..., : keys.shape[2]].to(values.dtype)
    out = weights.reshape(*folded.shape[:2], -1) @ values[0]
    return out.view(1, heads, tokens, -1).transpose(1, 2)


def _mask(config: Any = None, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Attention:
    if use_vmap:
        raise Unpackable("it overlays its causal mask with another")
    is_chunk = bool(local_size) and local_size == getattr(config, "attention_chunk_size", None)
    return _layout.get()(Window(local_size or 0, is_chunk))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if name not in _HARMLESS and option is not None and option is not False:
            raise Unpackable(f"its attention uses {name}")
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap or 0.0, s_aux)
    return attention_mask(query, key, value, softmax), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
