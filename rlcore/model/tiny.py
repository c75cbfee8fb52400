"""Writes tiny random models of real architectures, with a tokenizer of bytes. They need no download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_DENSE = {"intermediate_size": 96, "num_key_value_heads": 2}
_EXPERTS = {**_DENSE, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {**_DENSE, "tie_word_embeddings": True},
    "qwen2": _DENSE,
    "qwen3": {**_DENSE, "head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "head_dim": 16},
    "gemma3_text": {
        **_DENSE,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 5.0,
    },
    "deepseek_v3": {
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
    "gpt2": {},
}
# These keys of `model` put adapters on every linear layer of a Qwen3 block.
LORA_SETTINGS: dict[str, Any] = {
    "lora_rank": 8,
    "lora_alpha": 16,
    "lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_model(folder: Path, architecture: str = "llama", seed: int = 0, **settings: Any) -> Path:
    """Write a model's folder and return it. The tokenizer adds a BOS token, and pads with its end token."""
    tokenizer = byte_tokenizer()
    common = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.08,  # large enough for a wrong mask or position to show
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(architecture, **common | ARCHITECTURES.get(architecture, {}) | settings)
    save_random(AutoModelForCausalLM, config, seed, folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_random(auto_class: Any, config: Any, seed: int, folder: Path) -> None:
    """Save a model of this config with random weights, among which a swapped or missing one shows."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(config)
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:  # norms and biases start out all alike
                tensor += 0.05 * torch.randn_like(tensor)
            if name.endswith("mm_input_projection_weight"):  # Gemma 3's starts at zero, which would hide every image
                tensor.normal_(0, 0.1)
            if "gemma4" in config.model_type and "k_norm" in name:  # it leaves the scale of its scores to this weight
                tensor *= len(tensor) ** -0.5
    model.save_pretrained(folder)


def byte_tokenizer() -> Any:
    """Return a tokenizer with one token for each byte, and a chat template."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)
