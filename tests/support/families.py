"""Settings of tiny models of today's families, for rlcore.testing.tiny_model."""

_DENSE = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_QWEN3_5 = {
    **_DENSE,
    **DELTA_NET,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32}

RECURRENT = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {**_QWEN3_5, **_QWEN_EXPERTS},
    "qwen3_next": {**_DENSE, **DELTA_NET, **_QWEN_EXPERTS},
    "nemotron_h": {
        **_DENSE,
        **_EXPERTS,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 48,
    },
    "lfm2": {**_DENSE, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
}
ATTENTION = {
    "gpt_oss": {
        **_DENSE,
        **_WINDOWS,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 2**17,
    },
    "gemma4_text": {
        **_DENSE,
        **_WINDOWS,
        "num_hidden_layers": 4,
        "layer_types": 2 * _WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 258,
        "final_logit_softcapping": 30.0,
    },
    "gemma2": {**_DENSE, "attn_logit_softcapping": 0.2, "sliding_window": 24},
    "llama4_text": {
        **_DENSE,
        "num_local_experts": 4,
        "intermediate_size_mlp": 128,
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 24,
        "floor_scale": 32,
    },
    "glm4_moe": {**_DENSE, **_EXPERTS, "n_routed_experts": 4, "first_k_dense_replace": 1},
}
FAMILIES = RECURRENT | ATTENTION

PADDED = {
    "glm_moe_dsa": {
        **_EXPERTS,
        "intermediate_size": 96,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "index_head_dim": 16,
        "index_n_heads": 32,
        "index_topk": 64,
    },
    "bloom": {},
}
