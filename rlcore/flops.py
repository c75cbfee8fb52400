"""The arithmetic of a forward pass, worked out from a model's config. Only matrix products count."""

from dataclasses import dataclass
from typing import Any

from rlcore.episodes import Media

_UNGATED = {"gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "phi", "bloom", "falcon", "starcoder2"}


@dataclass(frozen=True)
class Flops:
    token: float  # in the layers' weights
    head: float  # for a token that is predicted
    pair: float  # in one layer, for a token and one that it attends to
    layers: int
    sliding_layers: int
    window: int

    @classmethod
    def of(cls, model_config: Any) -> "Flops":
        config = model_config.get_text_config()

        def get(*names: str) -> int:
            return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)

        hidden, layers, heads = get("hidden_size"), get("num_hidden_layers"), get("num_attention_heads") or 1
        if latent := get("kv_lora_rank"):
            rotary, plain, value = get("qk_rope_head_dim"), get("qk_nope_head_dim"), get("v_head_dim")
            key, low_rank = rotary + plain, get("q_lora_rank")
            queries = low_rank * (hidden + heads * key) if low_rank else hidden * heads * key
            attention = queries + hidden * (latent + rotary) + latent * heads * (plain + value) + heads * value * hidden
        else:
            key = value = get("head_dim") or hidden // heads
            attention = 2 * hidden * key * (heads + (get("num_key_value_heads") or heads))

        inner = get("intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        dense = (2 if config.model_type in _UNGATED else 3) * hidden * inner
        sparse_layers, sparse = 0, 0
        if experts := get("n_routed_experts", "num_experts", "num_local_experts"):
            active = (get("num_experts_per_tok") + get("n_shared_experts")) * (get("moe_intermediate_size") or inner)
            sparse = hidden * (experts + 3 * (active + get("shared_expert_intermediate_size")))
            every, dense_only = get("decoder_sparse_step") or 1, getattr(config, "mlp_only_layers", None) or ()
            later = range(get("first_k_dense_replace"), layers)
            sparse_layers = sum((index + 1) % every == 0 and index not in dense_only for index in later)
        weights = layers * attention + sparse_layers * sparse + (layers - sparse_layers) * dense

        window, kinds = get("sliding_window"), getattr(config, "layer_types", None)
        sliding = kinds.count("sliding_attention") if kinds else layers * bool(window)
        return cls(2 * weights, 2 * hidden * get("vocab_size"), 2 * heads * (key + value), layers, sliding, window)

    def of_tokens(self, start: int, stop: int) -> float:
        """For a sequence's tokens from position `start` up to `stop`, without the head."""
        return self.token * (stop - start) + self.pair * (self._pairs(stop) - self._pairs(start))

    def _pairs(self, length: int) -> float:
        beyond = max(length - self.window, 0)
        return (self.layers * length * (length + 1) - self.sliding_layers * beyond * (beyond + 1)) / 2


def encoder_flops(model_config: Any, media: Media) -> float:
    """Of the vision encoder's layers. A patch attends within its frame, its tile or its window."""
    config = model_config.vision_config
    hidden, layers = getattr(config, "embed_dim", config.hidden_size), getattr(config, "depth", 0)
    inner = getattr(config, "intermediate_size", None) or int(config.mlp_ratio * hidden)
    if layers:  # Qwen's
        reach = media.patches / -(-media.size[0] // config.temporal_patch_size)
    else:
        layers, reach = config.num_hidden_layers, (config.image_size // config.patch_size) ** 2
    is_windowed = hasattr(config, "fullatt_block_indexes")  # that encoder also has a gate
    full = len(config.fullatt_block_indexes) if is_windowed else layers
    window = min((config.window_size // config.patch_size) ** 2, reach) if is_windowed else 0
    weights = layers * hidden * (4 * hidden + (3 if is_windowed else 2) * inner)
    return media.patches * (2 * weights + 4 * hidden * (full * reach + (layers - full) * window))
