"""Tiny random vision-language models with their processors. They need no download."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from rlcore.testing.models import _save_random, _tokenizer

_BLOCKS = {"depth": 2, "num_heads": 2, "initializer_range": 0.08}
_QWEN = {**_BLOCKS, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
_QWEN3 = {**_QWEN, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_SMOL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
# The encoder's settings, and the names of the classes of the processor, and of those for images and for videos.
_FAMILIES: dict[str, tuple[dict[str, Any], str, str, str | None]] = {
    "qwen2_vl": ({**_BLOCKS, "embed_dim": 64, "hidden_size": 128}, "Qwen2VL", "Qwen2VL", "Qwen2VL"),
    "qwen2_5_vl": ({**_QWEN, "fullatt_block_indexes": [1]}, "Qwen2_5_VL", "Qwen2VL", "Qwen2VL"),
    "qwen3_vl": (_QWEN3, "Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_vl_moe": (_QWEN3, "Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "idefics3": (_SMOL, "Idefics3", "Idefics3", None),
    "smolvlm": (_SMOL, "SmolVLM", "SmolVLM", "SmolVLM"),
}
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}{% endfor %}{% endif %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_vision_model(folder: Path, architecture: str = "qwen2_5_vl", seed: int = 0, patch: int = 4) -> Path:
    """Writes a model folder. An image token stands for 2 x 2 patches, each `patch` pixels wide."""
    (encoder, *classes), tokenizer = _FAMILIES[architecture], _tokenizer()
    tokenizer.backend_tokenizer.post_processor = None  # as in these families, the template writes every token
    text: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    text |= {"initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    if architecture.startswith("qwen"):
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        tokenizer.add_tokens([f"<|{name}|>" for name in names.values()], special_tokens=True)
        top = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        if "qwen3" in architecture:
            text["rope_parameters"]["mrope_interleaved"] = True
        if "moe" in architecture:
            text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        images: dict[str, Any] = {"patch_size": patch, "size": {"shortest_edge": 64, "longest_edge": 2**16}}
        encoder = encoder | ({"window_size": 4 * patch} if architecture == "qwen2_5_vl" else {})
        marker, options = "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>", {}
    else:
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        special = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
        tokenizer.add_tokens(special, special_tokens=True)
        top = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 1}
        text["model_type"], encoder = "llama", encoder | {"image_size": 4 * patch}
        images = {"size": {"longest_edge": 8 * patch}, "max_image_size": {"longest_edge": 4 * patch}}
        marker, options = "<{{ part.type }}>", {"image_seq_len": 4}
    parts = {"image_processor": getattr(transformers, f"{classes[1]}ImageProcessor")(**images)}
    if classes[2]:
        parts["video_processor"] = getattr(transformers, f"{classes[2]}VideoProcessor")(**images)
    tokenizer.chat_template = template = _TEMPLATE.replace("MARKER", marker)
    processor = getattr(transformers, f"{classes[0]}Processor")
    processor(tokenizer=tokenizer, chat_template=template, **parts, **options).save_pretrained(folder)
    text["vocab_size"] = len(tokenizer)
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=encoder | {"patch_size": patch}, **top)
    _save_random(AutoModelForImageTextToText, config, seed, folder)
    return folder
