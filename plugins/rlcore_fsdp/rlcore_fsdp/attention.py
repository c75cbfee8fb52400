"""Our place in transformers' attention interface.

A model asks for a mask for each kind of layer, and hands it to its attention function. Our "mask" is
the attention itself: a callable that knows how the one row of tokens is laid out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "rlcore"

# (queries, keys, values, scale), each [1, heads, tokens, size], to [1, tokens, heads, size]
Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
Layout = Callable[[int | None], Attention]  # from a layer's sliding window

# Arguments that do not change the result. Any other, such as a soft cap or sinks, would be dropped silently.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"}
_layout: ContextVar[Layout] = ContextVar("layout")


class Unpackable(Exception):
    """Why a model cannot take several sequences in one row."""


@contextmanager
def laid_out(layout: Layout) -> Iterator[None]:
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def masked_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    """An Attention under `visible`, [queries, keys]. None is causal, where the keys are the queries' own."""
    if visible is None:
        out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)
    # The heads that share a key head pass as more queries, since no fused kernel takes both them and a mask.
    _, heads, tokens, size = queries.shape
    folded, visible = queries.reshape(1, keys.shape[1], -1, size), visible.repeat(heads // keys.shape[1], 1)
    out = F.scaled_dot_product_attention(folded, keys, values, visible, scale=scale)
    return out.reshape(1, heads, tokens, -1).transpose(1, 2)


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Attention:
    if use_vmap:
        raise Unpackable("it overlays its causal mask with another")
    return _layout.get()(local_size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Attention,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if name not in _HARMLESS and option is not None and option is not False:
            raise Unpackable(f"its attention uses {name}")
    return attention_mask(query, key, value, query.shape[-1] ** -0.5 if scaling is None else scaling), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
