"""The forward pass of a Llama-like decoder layer, dense or with routed experts, over a packed row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore_fsdp.attention import Attention, Softmax
from rlcore_fsdp.triton_layers import experts, linear
from rlcore_fsdp.triton_layers.linear import project, project_normed
from rlcore_fsdp.triton_layers.pointwise import normalise, split_heads

# These are matched by class name, since related models differ in ways that a trial in bf16 would not show.
_KINDS = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3VLText")}


def can_run(layer: Any) -> bool:
    """Return whether `forward` is written for this layer, with its adapters and its weights' formats."""
    if type(layer).__name__ not in _KINDS or layer.self_attn.config.hidden_act != "silu":
        return False
    if _has_experts(layer) and not experts.can_run(layer.mlp):
        return False
    return all(map(linear.can_join, _projections(layer)))


def place_side_by_side(layer: Any) -> None:
    """Move the weights that are multiplied together next to each other."""
    for linears in _projections(layer):
        linear.place_side_by_side(linears)


def forward(
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Attention,
    position_embeddings: tuple[Tensor, Tensor],
    read: Tensor | None,
    **_: Any,
) -> Tensor:
    """Take the arguments of transformers' own layer, and return its output.

    With `read`, only those tokens' outputs are right. Without a gradient, the input may be overwritten.
    """
    attention = layer.self_attn
    for_heads, for_output, *for_mlp = _projections(layer)
    cos, sin = (each.contiguous() for each in position_embeddings)

    joined, residual = project_normed(hidden_states.squeeze(0).contiguous(), layer.input_layernorm, for_heads)
    heads = split_heads(joined, attention, cos, sin)
    attended = attention_mask(*(each.transpose(0, 1)[None] for each in heads), Softmax(attention.scaling))
    attended = attended.reshape(len(residual), -1).contiguous()
    if read is not None:
        attended = attended.index_select(0, read)
        residual = residual.index_select(0, read)
    states = project(attended, for_output, residual)

    if for_mlp:
        gated, residual = project_normed(states, layer.post_attention_layernorm, for_mlp[0], gated=True)
        states = project(gated, for_mlp[1], residual)
    else:
        normed, residual = normalise(states, layer.post_attention_layernorm)
        states = experts.mix(normed, layer.mlp, residual)
    if read is not None:
        return hidden_states.new_zeros(hidden_states.shape).index_copy(1, read, states[None])
    # FSDP hooks the output, and would lose its hook on a view that the model then changes in place.
    return torch.ops.aten._unsafe_view(states, hidden_states.shape)


def _has_experts(layer: Any) -> bool:
    return hasattr(layer.mlp, "experts")


def _projections(layer: Any) -> list[Sequence[Any]]:
    """Return the layer's linear layers, grouped by their input."""
    attention = layer.self_attn
    mlp = layer.mlp
    groups: list[Sequence[Any]] = [(attention.q_proj, attention.k_proj, attention.v_proj), (attention.o_proj,)]
    return groups if _has_experts(layer) else [*groups, (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)]
