"""The forward pass of a Llama-like decoder layer, dense or with routed experts, over a packed row."""

from typing import Any

import torch
from torch import Tensor

from rlcore_fsdp.attention import Attention, Softmax, attend_by_token
from rlcore_fsdp.triton_layers import experts
from rlcore_fsdp.triton_layers.linear import Projection, can_join
from rlcore_fsdp.triton_layers.pointwise import normalise, split_heads

# These are matched by class name, since related models differ in ways that a trial in bf16 would not show.
_KINDS = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3VLText")}


def can_run(layer: Any) -> bool:
    """Return whether TritonLayer is written for this layer, with its adapters and its weights' formats."""
    is_known = type(layer).__name__ in _KINDS and type(layer).__module__.startswith("transformers.models.")
    if not is_known or layer.self_attn.config.hidden_act != "silu":
        return False
    if hasattr(layer.mlp, "experts") and not experts.can_run(layer.mlp):
        return False
    return all(map(can_join, _linears(layer)))


class TritonLayer:
    """Computes what a layer of transformers does, from that layer's own parameters."""

    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        self._projections = [Projection(*linears) for linears in _linears(layer)]
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._shape = attention.config.num_attention_heads, attention.config.num_key_value_heads, attention.head_dim
        self._softmax = Softmax(attention.scaling)
        self._mlp = layer.mlp

    def place_side_by_side(self) -> None:
        """Move the weights that are multiplied together next to each other."""
        for projection in self._projections:
            projection.place_side_by_side()

    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Attention,
        position_embeddings: tuple[Tensor, Tensor],
        read: Tensor | None,
        **_: Any,
    ) -> Tensor:
        """Take the arguments of transformers' own layer, and return its output.

        With `read`, only those tokens' outputs are right. Without a gradient, the input may be overwritten.
        """
        qkv_proj, o_proj, *dense = self._projections
        cos, sin = (each.contiguous() for each in position_embeddings)

        normed, residual = normalise(hidden_states.squeeze(0).contiguous(), self._norms[0])
        heads = split_heads(qkv_proj(normed), self._head_norms, cos, sin, self._shape)
        attended = attend_by_token(attention_mask, *heads, self._softmax).flatten(1)
        if read is not None:
            attended = attended.index_select(0, read)
            residual = residual.index_select(0, read)
        states = o_proj(attended, residual)

        normed, residual = normalise(states, self._norms[1])
        if dense:
            gate_up_proj, down_proj = dense
            states = down_proj(gate_up_proj(normed, gated=True), residual)
        else:
            states = experts.mix(normed, self._mlp, residual)
        if read is not None:
            return hidden_states.new_zeros(hidden_states.shape).index_copy(1, read, states[None])
        # FSDP hooks the output, and would lose its hook on a view that the model then changes in place.
        return torch.ops.aten._unsafe_view.default(states, hidden_states.shape)


def _linears(layer: Any) -> list[tuple[Any, ...]]:
    """Return the layer's linear layers, grouped by their input."""
    attention = layer.self_attn
    mlp = layer.mlp
    groups: list[tuple[Any, ...]] = [(attention.q_proj, attention.k_proj, attention.v_proj), (attention.o_proj,)]
    return groups if hasattr(mlp, "experts") else [*groups, (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)]
