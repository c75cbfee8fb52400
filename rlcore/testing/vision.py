"""Writes tiny random vision-language models with their processors. They need no download."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from rlcore.model.tiny import byte_tokenizer, save_random

_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}{% endfor %}{% endif %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass
class _Family:
    processor: str  # the start of its class's name
    parts: dict[str, Any]  # the processor's arguments
    marker: str  # what the chat template writes for an image
    # the vision config's settings; `top` and `text` hold those of the whole model and the language model
    encoder: dict[str, Any]
    top: dict[str, Any]
    text: dict[str, Any] = field(default_factory=dict)


def tiny_vision_model(folder: Path, architecture: str = "qwen2_5_vl", seed: int = 0, patch: int = 4) -> Path:
    """Write a model's folder and return it. An image token stands for 2 x 2 patches, each `patch` pixels wide."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None  # as in these families, the template writes every token
    family = _FAMILIES[architecture](architecture, tokenizer, patch)
    tokenizer.chat_template = template = _TEMPLATE.replace("MARKER", family.marker)
    processor = getattr(transformers, f"{family.processor}Processor")
    processor(tokenizer=tokenizer, chat_template=template, **family.parts).save_pretrained(folder)
    text = _TEXT | family.text | {"vocab_size": len(tokenizer)}
    encoder = family.encoder | {"patch_size": patch}
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=encoder, **family.top)
    save_random(AutoModelForImageTextToText, config, seed, folder)
    return folder


def _add_tokens(tokenizer: Any, **tokens: str) -> dict[str, int]:
    """Add special tokens, and return their ids under the names that the model's config uses."""
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _add_named_tokens(tokenizer: Any, **tokens: str) -> dict[str, int]:
    """Add special tokens that are also attributes of the tokenizer, where Gemma's processors look for them."""
    ids = _add_tokens(tokenizer, **tokens)
    tokenizer._set_model_specific_special_tokens({f"{name}_token": token for name, token in tokens.items()})
    return ids


def _qwen(architecture: str, tokenizer: Any, patch: int) -> _Family:
    frame = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    top = _add_tokens(tokenizer, image="<|image_pad|>", video="<|video_pad|>", **frame)
    rotary: dict[str, Any] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text: dict[str, Any] = {"rope_parameters": rotary}
    encoder: dict[str, Any] = {"depth": 2, "num_heads": 2, "initializer_range": 0.08}
    processor = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(architecture, "Qwen3VL")
    if architecture == "qwen2_vl":
        encoder |= {"embed_dim": 64, "hidden_size": 128}
    else:
        encoder |= {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
    if architecture == "qwen2_5_vl":
        encoder |= {"fullatt_block_indexes": [1], "window_size": 4 * patch}
    if processor == "Qwen3VL":
        rotary["mrope_interleaved"] = True
        encoder["num_position_embeddings"] = 16
    if architecture.startswith("qwen3_vl"):
        encoder["deepstack_visual_indexes"] = [0]
    if architecture.startswith("qwen3_5"):
        rotary |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    if "moe" in architecture:
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if architecture == "qwen3_5_moe":
        text["shared_expert_intermediate_size"] = 32
    images = {"patch_size": patch, "size": {"shortest_edge": 64, "longest_edge": 2**16}}
    videos = transformers.Qwen3VLVideoProcessor if processor == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
    parts = {"image_processor": transformers.Qwen2VLImageProcessor(**images), "video_processor": videos(**images)}
    return _Family(processor, parts, "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>", encoder, top, text)


def _smolvlm(architecture: str, tokenizer: Any, patch: int) -> _Family:
    top = _add_tokens(tokenizer, image="<image>") | {"scale_factor": 2, "pad_token_id": 1}
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    others = ["<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer.add_tokens(others, special_tokens=True)
    name = "SmolVLM" if architecture == "smolvlm" else "Idefics3"
    images = {"size": {"longest_edge": 8 * patch}, "max_image_size": {"longest_edge": 4 * patch}}
    parts = {"image_processor": getattr(transformers, f"{name}ImageProcessor")(**images), "image_seq_len": 4}
    if architecture == "smolvlm":
        parts["video_processor"] = transformers.SmolVLMVideoProcessor(**images)
    return _Family(name, parts, "<{{ part.type }}>", _ENCODER | {"image_size": 4 * patch}, top, {"model_type": "llama"})


def _gemma3(architecture: str, tokenizer: Any, patch: int) -> _Family:
    ids = _add_named_tokens(tokenizer, image="<image_soft_token>", boi="<start_of_image>", eoi="<end_of_image>")
    top = {f"{name}_token_index": ids[f"{name}_token_id"] for name in ("image", "boi", "eoi")}
    images = transformers.Gemma3ImageProcessor(size={"height": 8 * patch, "width": 8 * patch})
    encoder = _ENCODER | {"image_size": 8 * patch, "vision_use_head": False}
    parts = {"image_processor": images, "image_seq_length": 16}
    return _Family("Gemma3", parts, "<start_of_image>", encoder, top | {"mm_tokens_per_image": 16}, _WINDOWS)


def _gemma4(architecture: str, tokenizer: Any, patch: int) -> _Family:
    top = _add_named_tokens(tokenizer, image="<|image|>", boi="<|image>", eoi="<image|>", audio="<|audio|>")
    top |= {"boa_token_id": _add_named_tokens(tokenizer, boa="<|audio>", eoa="<audio|>")["boa_token_id"]}
    top |= _add_tokens(tokenizer, video="<|video|>")
    images = {"patch_size": patch, "max_soft_tokens": 70, "pooling_kernel_size": 2}
    parts = {
        "feature_extractor": transformers.Gemma4AudioFeatureExtractor(),
        "image_processor": transformers.Gemma4ImageProcessor(**images),
        "video_processor": transformers.Gemma4VideoProcessor(**images),
    }
    encoder = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
    encoder["position_embedding_size"] = 64
    text = _WINDOWS | {"use_bidirectional_attention": "vision", "global_head_dim": 32, "pad_token_id": 0}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
    text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    return _Family("Gemma4", parts, "<|image|>", encoder, top, text)


def _mistral3(architecture: str, tokenizer: Any, patch: int) -> _Family:
    ids = _add_tokens(tokenizer, image="[IMG]", row="[IMG_BREAK]", end="[IMG_END]")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 16 * patch}, patch_size=patch)
    parts = {"image_processor": images, "patch_size": patch, "spatial_merge_size": 2}
    encoder = _ENCODER | {"image_size": 16 * patch, "head_dim": 16}
    top = {"image_token_index": ids["image_token_id"], "tie_word_embeddings": False}
    return _Family("Pixtral", parts, "[IMG]", encoder, top, {"sliding_window": None})


_FAMILIES: dict[str, Callable[[str, Any, int], _Family]] = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _qwen),
    **dict.fromkeys(["idefics3", "smolvlm"], _smolvlm),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
}
