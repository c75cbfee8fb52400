"""Implements grouped-query and multi-head latent attention (MLA), on states of shape [own tokens, 1, hidden].

Megatron's modules read the sequences' lengths back from the device in every layer, and without Transformer Engine
its latent attention has wrong gradients under sequence parallelism.
"""

import math

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from rlcore_megatron.backend import WholeLinear, column_linear, norm, row_linear
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.packed_attention import Layout, TeAttention, TorchAttention

_LATENT_EPS = 1e-6  # transformers uses this for the two latent norms, whatever the config says.


class Attention(nn.Module):
    """Computes grouped-query attention, with the heads divided between the tensor-parallel ranks."""

    def __init__(self, blueprint: Blueprint, layer: int) -> None:
        super().__init__()
        config = blueprint.config
        size = blueprint.config.kv_channels
        self._is_gated = config.attention_output_gate  # The projection then has a gate after each query head.
        heads = (config.num_attention_heads * (1 + self._is_gated), config.num_query_groups, config.num_query_groups)
        self._heads = [count // blueprint.groups.tp.size() for count in heads]
        self.linear_qkv = column_linear(blueprint, config.hidden_size, sum(heads) * size, config.add_qkv_bias)
        self.q_layernorm = norm(blueprint, size) if config.qk_layernorm else nn.Identity()
        self.k_layernorm = norm(blueprint, size) if config.qk_layernorm else nn.Identity()
        self.core_attention = _core(blueprint)(blueprint, layer, config.softmax_scale or size**-0.5, (size, size))
        self.linear_proj = row_linear(blueprint, config.num_attention_heads * size, config.hidden_size)

    def forward(self, hidden: Tensor, layout: Layout) -> Tensor:
        """Project to queries, keys and values in one product, apply RoPE, attend, and project back."""
        heads = self.linear_qkv(hidden)[0].squeeze(1).unflatten(1, (sum(self._heads), -1))
        queries, keys, values = heads.split(self._heads, 1)
        if self._is_gated:
            queries, gate = queries.unflatten(1, (-1, 2)).unbind(2)
        queries, keys = layout.rotate(self.q_layernorm(queries)), layout.rotate(self.k_layernorm(keys))
        mixed = self.core_attention(queries, keys, values, layout).flatten(1)
        if self._is_gated:
            mixed = mixed * gate.sigmoid().flatten(1)
        return self.linear_proj(mixed[:, None])[0]


class LatentAttention(nn.Module):
    """Computes DeepSeek's multi-head latent attention (MLA), whose keys and values come from a low-rank state."""

    def __init__(self, blueprint: Blueprint, layer: int) -> None:
        super().__init__()
        self._config = blueprint.config
        self._group = blueprint.groups.tp
        config = blueprint.config
        hidden = config.hidden_size
        heads = config.num_attention_heads
        size = config.qk_head_dim
        key_size = size + config.qk_pos_emb_head_dim
        value_size = config.v_head_dim
        if config.q_lora_rank:
            self.linear_q_down_proj = WholeLinear(blueprint, hidden, config.q_lora_rank)
            self.q_layernorm = norm(blueprint, config.q_lora_rank, _LATENT_EPS)
            self.linear_q_up_proj = column_linear(blueprint, config.q_lora_rank, heads * key_size)
        else:
            self.linear_q_proj = column_linear(blueprint, hidden, heads * key_size)
        self.linear_kv_down_proj = WholeLinear(blueprint, hidden, config.kv_lora_rank + config.qk_pos_emb_head_dim)
        self.kv_layernorm = norm(blueprint, config.kv_lora_rank, _LATENT_EPS)
        self.linear_kv_up_proj = column_linear(blueprint, config.kv_lora_rank, heads * (size + value_size))
        # This is YaRN's mscale.
        sharpening = 1 + 0.1 * config.mscale_all_dim * math.log(max(config.rotary_scaling_factor, 1))
        self.core_attention = _core(blueprint)(blueprint, layer, sharpening**2 / key_size**0.5, (key_size, value_size))
        self.linear_proj = row_linear(blueprint, heads * value_size, hidden)

    def forward(self, hidden: Tensor, layout: Layout) -> Tensor:
        """Expand the latent state to keys and values, append the RoPE part to each key, and attend."""
        config = self._config
        heads = (config.num_attention_heads // self._group.size(), -1)
        if config.q_lora_rank:
            queries = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)[0]))[0]
        else:
            queries = self.linear_q_proj(hidden)[0]
        queries = queries.squeeze(1).unflatten(1, heads)
        plain, turned = queries.split([config.qk_head_dim, config.qk_pos_emb_head_dim], 2)
        queries = torch.cat([plain, layout.rotate(turned)], 2)

        latent, turned = self.linear_kv_down_proj(hidden)[0].split([config.kv_lora_rank, config.qk_pos_emb_head_dim], 2)
        both = self.linear_kv_up_proj(self.kv_layernorm(latent))[0].squeeze(1).unflatten(1, heads)
        keys, values = both.split([config.qk_head_dim, config.v_head_dim], 2)
        turned = layout.rotate(gather_from_sequence_parallel_region(turned, group=self._group))  # All heads share it.
        keys = torch.cat([keys, turned.expand(-1, heads[0], -1)], 2)
        return self.linear_proj(self.core_attention(queries, keys, values, layout).flatten(1)[:, None])[0]


def _core(blueprint: Blueprint) -> type[TeAttention | TorchAttention]:
    return TeAttention if blueprint.uses_te else TorchAttention
