"""Describes each architecture as a table of its tensors, and its sizes in Megatron's terms."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Literal, NamedTuple

from rlcore import UsageError

Split = Literal["rows", "columns"] | None


class Source(NamedTuple):
    """A source names the tensors of the files that are concatenated, by rows, into one tensor in memory."""

    names: tuple[str, ...]  # A name may contain {layer} and {expert}.
    split: Split  # The dimension in which tensor parallelism divides each of them.
    # The first tensor may itself stack several, which are split one by one. This gives their rows, from the config.
    sections: Callable[[Any], tuple[int, ...]] | None = None


@dataclass(frozen=True)
class Architecture:
    """Maps a model to Megatron.

    It is registered by `model_type` in the entry points "rlcore_megatron.architectures".
    """

    tensors: Mapping[str, Source]  # The keys are the names in memory.
    settings: Callable[[Any], dict[str, Any]]  # Maps transformers' config to fields of Megatron's TransformerConfig.
    partial_rotary: bool = False  # RoPE turns only the part of a head that `partial_rotary_factor` gives.

    @staticmethod
    @functools.cache
    def of(model_type: str) -> "Architecture":
        """Load the architecture that is registered for a model type, or raise UsageError."""
        offered = entry_points(group="rlcore_megatron.architectures")
        if model_type not in offered.names:
            raise UsageError(
                f"engine=megatron has no table for {model_type} models, only for {', '.join(sorted(offered.names))}. "
                "Set engine=fsdp, or add a table as docs/megatron.md shows."
            )
        return offered[model_type].load()


def whole(name: str) -> Source:
    """Describe a tensor that every tensor-parallel rank holds in full."""
    return Source((name,), None)


def rows(*names: str) -> Source:
    """Describe tensors that are split by rows, as in a column-parallel layer, and then concatenated."""
    return Source(names, "rows")


def columns(name: str) -> Source:
    """Describe a tensor that is split by columns, as in a row-parallel layer."""
    return Source((name,), "columns")


def in_layers(ours: str, theirs: str, table: Mapping[str, Source]) -> dict[str, Source]:
    """Prefix a table's names for every layer: with `ours` in memory, and with `theirs` in the files."""
    return {
        f"layers.{{layer}}.{ours}{name}": source._replace(
            names=tuple(f"model.layers.{{layer}}.{theirs}{each}" for each in source.names)
        )
        for name, source in table.items()
    }


def _delta_net_channels(config: Any) -> tuple[int, ...]:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return keys, keys, config.linear_num_value_heads * config.linear_value_head_dim


_MLP = {
    "linear_fc1.weight": rows("gate_proj.weight", "up_proj.weight"),
    "linear_fc2.weight": columns("down_proj.weight"),
}
_DECODER = {
    "embedding.weight": rows("model.embed_tokens.weight"),
    "final_layernorm.weight": whole("model.norm.weight"),
    "output_layer.weight": rows("lm_head.weight"),
    "score.weight": whole("score.weight"),
    "score.bias": whole("score.bias"),
    **in_layers("input_layernorm.", "input_layernorm.", {"weight": whole("weight")}),
    **in_layers("pre_mlp_layernorm.", "post_attention_layernorm.", {"weight": whole("weight")}),
    **in_layers("mlp.", "mlp.", _MLP),
}
_ATTENTION = {
    "linear_qkv.weight": rows("q_proj.weight", "k_proj.weight", "v_proj.weight"),
    "linear_qkv.bias": rows("q_proj.bias", "k_proj.bias", "v_proj.bias"),
    "q_layernorm.weight": whole("q_norm.weight"),
    "k_layernorm.weight": whole("k_norm.weight"),
    "linear_proj.weight": columns("o_proj.weight"),
}
_LATENT_ATTENTION = {
    "linear_q_proj.weight": rows("q_proj.weight"),
    "linear_q_down_proj.weight": whole("q_a_proj.weight"),
    "q_layernorm.weight": whole("q_a_layernorm.weight"),
    "linear_q_up_proj.weight": rows("q_b_proj.weight"),
    "linear_kv_down_proj.weight": whole("kv_a_proj_with_mqa.weight"),
    "kv_layernorm.weight": whole("kv_a_layernorm.weight"),
    "linear_kv_up_proj.weight": rows("kv_b_proj.weight"),
    "linear_proj.weight": columns("o_proj.weight"),
}
_DELTA_NET = {
    "in_proj.weight": Source(
        ("in_proj_qkv.weight", "in_proj_z.weight", "in_proj_b.weight", "in_proj_a.weight"), "rows", _delta_net_channels
    ),
    "taps": Source(("conv1d.weight",), "rows", _delta_net_channels),
    "A_log": rows("A_log"),
    "dt_bias": rows("dt_bias"),
    "norm_weight": whole("norm.weight"),
    "out_proj.weight": columns("out_proj.weight"),
}
_ROUTER = {"weight": whole("weight"), "expert_bias": whole("e_score_correction_bias")}
_EXPERTS = {
    **in_layers("mlp.router.", "mlp.gate.", _ROUTER),
    **in_layers("mlp.experts.", "mlp.experts.{expert}.", _MLP),
    **in_layers("mlp.shared_experts.", "mlp.shared_experts.", _MLP),
}
_GATED_SHARED_EXPERT = {
    **in_layers("mlp.shared_experts.", "mlp.shared_expert.", _MLP),
    **in_layers("mlp.shared_expert_gate.", "mlp.shared_expert_gate.", {"weight": whole("weight")}),
}
_PREDICTOR = {
    "enorm.weight": whole("enorm.weight"),
    "hnorm.weight": whole("hnorm.weight"),
    "eh_proj.weight": whole("eh_proj.weight"),
    "final_layernorm.weight": whole("shared_head.norm.weight"),
}
# The files of a multi-token prediction layer repeat these two tensors of the model.
PREDICTOR_COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def _decoder(config: Any) -> dict[str, Any]:
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "layernorm_epsilon": config.rms_norm_eps,
    }


def _llama(config: Any) -> dict[str, Any]:
    return _decoder(config) | {"ffn_hidden_size": config.intermediate_size}


def _qwen2(config: Any) -> dict[str, Any]:
    return _llama(config) | {"add_qkv_bias": True}


def _qwen3(config: Any) -> dict[str, Any]:
    return _llama(config) | {"qk_layernorm": True}


def _experts(config: Any, count: int, is_sparse: Callable[[int], bool]) -> dict[str, Any]:
    return {
        "num_moe_experts": count,
        "moe_layer_freq": [int(is_sparse(layer)) for layer in range(config.num_hidden_layers)],
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
    }


def _qwen3_moe(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    dense = config.mlp_only_layers
    return _qwen3(config) | _experts(config, config.num_experts, lambda i: i not in dense and (i + 1) % step == 0)


def _deepseek_v3(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    yarn = {"rotary_scaling_factor": rope.get("factor", 1.0), "mscale_all_dim": rope.get("mscale_all_dim") or 0.0}
    return {
        **_llama(config),
        **_sigmoid_experts(config),
        **yarn,
        "multi_latent_attention": True,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
    }


def _sigmoid_experts(config: Any) -> dict[str, Any]:
    return {
        **_experts(config, config.n_routed_experts, lambda layer: layer >= config.first_k_dense_replace),
        "moe_shared_expert_intermediate_size": config.moe_intermediate_size * config.n_shared_experts or None,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": config.n_group,
        "moe_router_group_topk": config.topk_group,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
    }


def _glm4_moe(config: Any) -> dict[str, Any]:
    attention = {"add_qkv_bias": config.attention_bias, "qk_layernorm": config.use_qk_norm}
    return _llama(config) | _sigmoid_experts(config) | attention


def _hybrid(config: Any) -> dict[str, Any]:
    sizes = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    return {
        **_decoder(config),
        **{f"linear_{size}": getattr(config, f"linear_{size}") for size in sizes},
        "linear_attention_freq": [int(kind == "linear_attention") for kind in config.layer_types],
        "qk_layernorm": True,
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
    }


def _qwen3_5(config: Any) -> dict[str, Any]:
    return _hybrid(config) | {"ffn_hidden_size": config.intermediate_size}


def _qwen3_5_moe(config: Any) -> dict[str, Any]:
    shared = config.shared_expert_intermediate_size
    gated = {"moe_shared_expert_intermediate_size": shared, "moe_shared_expert_gate": True}
    return _hybrid(config) | _experts(config, config.num_experts, lambda layer: True) | gated


LLAMA = Architecture(_DECODER | in_layers("self_attention.", "self_attn.", _ATTENTION), _llama)
QWEN2 = Architecture(LLAMA.tensors, _qwen2)
QWEN3 = Architecture(LLAMA.tensors, _qwen3)
QWEN3_MOE = Architecture({**LLAMA.tensors, **_EXPERTS}, _qwen3_moe)
DEEPSEEK_V3 = Architecture(
    _DECODER | in_layers("self_attention.", "self_attn.", _LATENT_ATTENTION) | _EXPERTS | in_layers("", "", _PREDICTOR),
    _deepseek_v3,
)
GLM4_MOE = Architecture({**QWEN3_MOE.tensors, **in_layers("", "", _PREDICTOR)}, _glm4_moe, partial_rotary=True)
QWEN3_5 = Architecture(
    {**LLAMA.tensors, **in_layers("self_attention.", "linear_attn.", _DELTA_NET)}, _qwen3_5, partial_rotary=True
)
QWEN3_5_MOE = Architecture({**QWEN3_5.tensors, **_EXPERTS, **_GATED_SHARED_EXPERT}, _qwen3_5_moe, partial_rotary=True)
