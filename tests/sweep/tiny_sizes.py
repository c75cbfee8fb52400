"""The values that make a config tiny: by a setting's name for all types, and by type where that is not enough."""

VOCABULARY = 288  # the tokenizer's 258 tokens, and room for image tokens and the like


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Each replaces a default that is set. Heads are 16 wide.
SIZES = {
    **_each(VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_each(0, "bos_token_id decoder_start_token_id"),
    **_each(1, "eos_token_id pad_token_id forced_eos_token_id"),
    **_each(512, "max_position_embeddings"),
    # Widths.
    **_each(64, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim"),
    **_each(64, "out_hidden_size text_hidden_size projection_dim projector_hidden_size projection_hidden_size"),
    **_each(64, "projection_hidden_dim encoder_hidden_size output_dim lru_width attention_hidden_size"),
    **_each(64, "input_embedding_size output_embedding_size ple_embed_dim vision_hidden_size backbone_hidden_size"),
    **_each(64, "adapter_in_dim adapter_out_dim adapter_input_size mm_embed_dim output_proj_dims upsample_groups"),
    **_each(64, "shape_embed_dim pronunciation_embed_dim"),
    **_each(96, "intermediate_size ffn_dim ffn_hidden_size d_ff dff dim_ff d_inner mlp_dim feed_forward_size"),
    **_each(96, "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    **_each(96, "first_dense_intermediate_size mlp_only_intermediate_size projection_intermediate_size"),
    **_each(96, "alignment_intermediate_size"),
    **_each(16, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank router_hidden_size"),
    # Depths, other than those of the main stack.
    **_each(2, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
    **_each(1, "first_k_dense_replace num_dense_layers max_window_layers resampler_depth"),
    # Attention.
    **_each(4, "num_attention_heads num_heads n_head n_heads attention_heads swa_num_attention_heads"),
    **_each(4, "encoder_attention_heads decoder_attention_heads num_sliding_attention_heads num_kv_heads"),
    **_each(4, "num_encoder_attention_heads num_decoder_attention_heads"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads"),
    **_each(16, "head_dim swa_head_dim d_kv d_head dim_head kv_channels attention_head_size"),
    **_each(8, "rotary_dim"),
    **_each(8, "sliding_window sliding_window_size attention_chunk_size attention_window_size local_attention"),
    # Latent and sparse attention.
    **_each(32, "q_lora_rank kv_lora_rank o_lora_rank"),
    **_each(16, "qk_nope_head_dim qk_rope_head_dim v_head_dim"),
    **_each(32, "qk_head_dim index_head_dim indexer_head_dim"),
    **_each(16, "index_n_heads indexer_n_heads"),  # with few heads, many scores tie at 0 and top-k is arbitrary
    **_each(8, "index_topk indexer_budget"),
    **_each(4, "index_block_size index_kpool"),
    **_each(2, "index_topk_blocks"),
    # Experts.
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts zero_expert_num"),
    **_each(1, "n_group topk_group num_expert_group"),
    **_each(32, "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size share_expert_dim"),
    **_each(32, "shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"),
    **_each(32, "moe_shared_expert_intermediate_size"),
    # Recurrent layers.
    **_each(16, "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    **_each(4, "linear_num_heads linear_num_value_heads"),
    **_each(2, "linear_num_key_heads n_groups"),
    **_each(8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank"),
    **_each(16, "chunk_size mamba_chunk_size"),
    # N-gram embeddings.
    **_each(64, "ngram_vocab_size_base"),
    **_each(2, "heads_per_ngram split_ngram_parts"),
}
TOWER_SIZES = {
    **_each(4, "num_key_value_heads"),
    **_each([0], "deepstack_visual_indexes fullatt_block_indexes global_attn_indexes intermediate_layers_indices"),
    **_each(1, "encoder_layers num_global_layers num_res_blocks"),
    **_each(32, "base_channels latent_channels output_channels"),
    **_each(2, "num_filters"),
    **_each(16, "downsample_hidden_size num_embeddings codebook_size position_embedding_size"),
    **_each(64, "codebook_dim vision_output_dim projector_input_dim projector_output_dim"),
}

# These take pixels or decoder inputs, so transformers only has to reload them.
NEEDS_MORE_THAN_TEXT = {
    *("blip", "blip-2", "instructblip", "instructblipvideo", "kosmos-2", "pix2struct", "udop"),
    *("idefics", "pi0", "pi05", "moshi", "gemma4_assistant", "gemma4_unified_assistant"),
}

# Released as a class that no mapping of text models names.
CLASSES = {
    "moshi": "MoshiForConditionalGeneration",
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}

# For a type whose default config transformers itself rejects.
ARGUMENTS = {"gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}}

_WIDE_HEAD = {"global_head_dim": 32}
_LOOP = {"n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 4}
_LOOP |= {"num_hidden_layers": 6, "layer_types": ["hybrid_sliding", "hybrid"] * 3, "mlp_layer_types": None}
_DOTS3 = {"per_layer_config": {2: {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}}}
_HEAD = {"head_dim": 16}
_MROPE = {"rope": {"mrope_section": [2, 3, 3]}}  # half of a head
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_COMPASS = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, **_MROPE["rope"]}}}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
_QWEN4_EXP = {**_INDEXER, "indexer_compress_ratio": 4}
_MOLMO = {"adapter_config": {"vision_feature_layer": [0]}}
_THINKER = {"vision_start_token_id": 258, "text_config": _MROPE}

# A sub-config's settings are nested under its name. `rope` is added to rope_parameters.
OVERRIDES = {
    **_each({"text_config": _MROPE}, "cosmos3_edge glm46v glm4v glm_ocr glmga hy_v4_vl paddleocr_vl"),
    **_each({"text_config": _MROPE}, "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe"),
    **_each(_HEAD, "hunyuan_v1_dense hunyuan_v1_moe ministral"),
    **_each(_CONVOLUTION, "lfm2 lfm2_moe"),
    **_each({"text_config": {"num_kv_shared_layers": 2}}, "gemma4_assistant gemma4_unified_assistant"),
    **_each(_MOLMO, "molmo2 molmo3"),
    **_each(_THINKER, "qwen2_5_omni_thinker qwen3_omni_moe_thinker"),
    "apertus1p5": {
        "text_config": {"vocab_size": VOCABULARY + 32},
        "audio_config": {"decoder_hidden_size": 32, "decoder_intermediate_size": 32, "decoder_num_layers": 1},
        "image_token_offset": VOCABULARY,
        "audio_token_offset": VOCABULARY + 16,
    },
    "minicpm3": {"scale_emb": 1, "dim_model_base": 64},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, **_each({"hidden_size_global": 64}, "encoder_config decoder_config")},
    "chameleon": {"vocabulary_map": {"<image>": 258, "IMGIMGAZ": 259}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
        "vision_config": {"sam_config": {"downsample_channels": [32, 64]}},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"text_config": _EXPERTS | _WIDE_HEAD},
    "dory": {
        "layer_types": None,
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"text_config": _DOTS3},
    "dots3_note_text": _DOTS3,
    "emu3": {"vocabulary_map": {"<image>": 258, "<|extra_200|>": 259, "<|visual token 000000|>": 260}},
    "ernie4_5_vl_moe": {"text_config": {"rope": {"mrope_section": [3, 3, 2]}}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {**_SHARED_KV, "intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4": {"text_config": _SHARED_KV | _WIDE_HEAD, "vision_config": {}, "audio_config": {}},
    "gemma4_text": {**_EXPERTS, **_WIDE_HEAD, "enable_moe_block": True},
    "gemma4_unified_text": _WIDE_HEAD,
    "gemma4_unified": {"text_config": _WIDE_HEAD, "vision_config": {}, "audio_config": {}},
    "glm4v_moe": {"text_config": {"rope": {"mrope_section": [2, 1, 1]}}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl": {"text_config": {**_HEAD, "rope": {"mrope_section": [2, 2, 2, 2]}}},
    "inkling2_loop": {"text_config": _LOOP},
    "inkling2_loop_text": _LOOP,
    "inkling_mm_model": {"vision_config": {"n_layers": 4, "patch_size": 4}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_layers": [1],
        "index_num_heads": 2,
        "mlp_only_layers": [0],
    },
    "lfm2_vl": {"text_config": _CONVOLUTION},
    "llama4": {"text_config": {"moe_layers": [1]}},
    "llama4_text": {"moe_layers": [1]},
    "mamba2": {"num_heads": 8},
    "mllama": {"text_config": {"num_hidden_layers": 3, "cross_attention_layers": [1]}},
    "moshi": {"audio_vocab_size": 16, "depth_decoder_config": {"input_size": 64, "audio_vocab_size": 16}},
    "muse_spark": {"audio_config": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4}},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [16, 32],
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
    },
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
    "zaya": {"num_experts_per_tok": 1},
}
