"""Handles the cases in which SGLang reads a config or an adapter differently from transformers and peft."""

from typing import Any

from rlcore import UsageError
from rlcore.model import Model

_DELTA_NET_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_ATTENTION = {"q_proj", "k_proj", "v_proj"}
# The names that --lora-target-modules accepts.
_ADAPTABLE = {
    *_ATTENTION,
    *("qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "wq_b", "wk", "weights_proj"),
}
# For these model types, SGLang gives any other adapter a buffer of the wrong size.
_ADAPTABLE_IN: dict[str, set[str]] = {"qwen3_next": {"o_proj"}, "gemma4": set(), "mistral3": set()}
# SGLang stacks the adapters of a fused layer, and drops or fails on one that lacks these partners.
_PARTNERS = {**dict.fromkeys(_ATTENTION, ("q_proj", "v_proj")), "up_proj": ("gate_proj",)}


def config_overrides(config: Any) -> dict[str, Any]:
    """Return the config keys that SGLang needs, and that a config saved by transformers may lack."""
    text = config.get_text_config()
    if text.model_type == "nemotron_h" and text is config:
        return {"mamba_n_groups": text.n_groups}  # Its layers read only this name, and default to 8.
    if text.model_type not in _DELTA_NET_TYPES:
        return {}
    # SGLang ignores layer_types.
    is_full = [kind == "full_attention" for kind in text.layer_types]
    interval = [*is_full, True].index(True) + 1
    if is_full != [number % interval == 0 for number in range(1, len(is_full) + 1)]:
        raise UsageError(
            "SGLang needs full attention at a fixed interval, and the layer_types of model.path have none. "
            "Set rollout=vllm or native."
        )
    overrides = {"full_attention_interval": interval}
    # It reads these two from outside rope_parameters, and takes defaults if they are not there.
    overrides |= {key: text.rope_parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
    if text is config:
        return overrides
    # Where a config leaves this out, SGLang adds Qwen3-VL's extra image features, for which Qwen3.5 has no weights.
    return {"text_config": overrides, "vision_config": {"deepstack_visual_indexes": []}}


def check_adapters(model: Model) -> None:
    """Raise UsageError, with targets that would work, if SGLang cannot serve the model's LoRA targets."""
    endings = tuple(f".{target}.weight" for target in model.adapter_config.target_modules)
    adapted = {tuple(name.rsplit(".", 2)[:2]) for name in model.shapes if f".{name}".endswith(endings)}
    kinds = {kind for _, kind in adapted}
    refused = kinds - _ADAPTABLE_IN.get(model.config.model_type, _ADAPTABLE)
    reason = f"SGLang takes no adapter on {', '.join(sorted(refused))} in this model. " if refused else ""
    alone = {kind for parent, kind in adapted for other in _PARTNERS.get(kind, ()) if (parent, other) not in adapted}
    if alone & _ATTENTION:
        alone |= _ATTENTION
        reason += "SGLang needs adapters on both q_proj and v_proj in every attention layer, or on none of q, k and v. "
    if "up_proj" in alone:
        reason += "SGLang takes an adapter on up_proj only with one on gate_proj. "
    if reason:
        usable = ",".join(sorted(kinds - refused - alone))
        remedy = f"model.lora_targets=[{usable}]" if usable else "other model.lora_targets"
        if _ADAPTABLE_IN.get(model.config.model_type) == set():
            remedy = "model.lora_rank=0"
        raise UsageError(f"{reason}Set {remedy}, or rollout=vllm or native.")
