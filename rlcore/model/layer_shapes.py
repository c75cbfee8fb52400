"""Derives the sizes of a model's layers from its config alone, for the estimates of FLOPs and memory."""

from dataclasses import dataclass
from typing import Any

_UNGATED = {"gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "phi", "bloom", "falcon", "starcoder2", "nemotron_h"}
_RECURRENT = {"linear_attention", "mamba"}


@dataclass
class LayerShape:
    """The sizes of one layer. Each width is the number of values for one token, summed over all heads."""

    weights: int = 0  # This many parameters multiply each token.
    queries: int = 0
    keys: int = 0
    values: int = 0
    outputs: int = 0  # This is the output width of its attention or recurrence.
    inner: int = 0  # This is the width of its MLP, or of the experts that a token is routed to.
    routed: int = 0  # This is the part of `inner` that lies between the two products of those experts.
    attends: bool = False
    window: int = 0  # It attends to this many tokens, and 0 means all.
    is_chunked: bool = False  # The window does not slide.
    shares_keys: bool = False  # It reads an earlier layer's KV cache.
    state: int = 0  # A sequence's recurrent state has this many fp32 values.
    state_products: int = 0  # Each token takes this many matrix products with that state.
    convolved: int = 0  # Its short convolution has this many channels.
    convolution_width: int = 0


def layer_shapes(model_config: Any) -> list[LayerShape]:
    """Return the shape of each layer of the language model. An unknown kind of layer counts as attention."""
    config = model_config.get_text_config()
    count = _get(config, "num_hidden_layers") or 1
    kinds = getattr(config, "layer_types", None) or [None] * count
    shapes = []
    for index, kind in enumerate(kinds[:count]):
        own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        shape = LayerShape(shares_keys=index >= count - _get(own, "num_kv_shared_layers"))
        if kind == "conv":
            _add_short_convolution(shape, own)
        elif kind in _RECURRENT and _get(own, "linear_num_value_heads"):
            _add_gated_delta_net(shape, own)
        elif kind in _RECURRENT and _get(own, "mamba_num_heads", "mamba_n_heads"):
            _add_mamba2(shape, own)
        elif kind not in ("moe", "mlp"):
            _add_attention(shape, own, kind)
        if config.model_type != "nemotron_h" or kind in ("moe", "mlp"):  # Nemotron-H has one part a layer.
            _add_feed_forward(shape, own, kind != "mlp" and _has_experts(own, index))
        shape.weights += 3 * _get(own, "hidden_size") * _get(own, "hidden_size_per_layer_input")
        shapes.append(shape)
    return shapes


def _get(config: Any, *names: str) -> int:
    """Return the first of these settings that the config has, or 0.

    A list with a value for each layer gives its maximum.
    """
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, list | tuple):
            value = max((each for each in value if isinstance(each, int)), default=0)
        if value and isinstance(value, int):
            return value
    return 0


def _add_attention(shape: LayerShape, config: Any, kind: str | None) -> None:
    hidden = _get(config, "hidden_size")
    heads = _get(config, "num_attention_heads") or 1
    shape.attends = True
    shape.is_chunked = kind == "chunked_attention"
    if kind != "full_attention":
        shape.window = _get(config, "attention_chunk_size" if shape.is_chunked else "sliding_window")
    if latent := _get(config, "kv_lora_rank"):
        rotary = _get(config, "qk_rope_head_dim")
        plain = _get(config, "qk_nope_head_dim")
        shape.queries = shape.keys = heads * (rotary + plain)
        shape.values = shape.outputs = heads * _get(config, "v_head_dim")
        low_rank = _get(config, "q_lora_rank")
        shape.weights += low_rank * (hidden + shape.queries) if low_rank else hidden * shape.queries
        shape.weights += hidden * (latent + rotary + shape.outputs) + latent * (heads * plain + shape.values)
        return
    size = _get(config, "head_dim") or hidden // heads
    shape.queries = shape.outputs = heads * size
    shape.keys = shape.values = (_get(config, "num_key_value_heads") or heads) * size
    gate = shape.outputs if _get(config, "linear_num_value_heads") else 0  # Qwen's hybrid models have this gate.
    projections = 1 if _get(config, "attention_k_eq_v") and not shape.window else 2
    shape.weights += hidden * (2 * shape.queries + gate + (0 if shape.shares_keys else projections * shape.keys))


def _add_gated_delta_net(shape: LayerShape, config: Any) -> None:
    heads = config.linear_num_value_heads
    key_size = config.linear_key_head_dim
    shape.queries = shape.keys = config.linear_num_key_heads * key_size
    shape.values = shape.outputs = heads * config.linear_value_head_dim
    shape.state = key_size * shape.values
    shape.state_products = 3
    _add_recurrent_projections(shape, config, 2 * heads, config.linear_conv_kernel_dim)


def _add_mamba2(shape: LayerShape, config: Any) -> None:
    heads = _get(config, "mamba_num_heads", "mamba_n_heads")
    key_size = _get(config, "ssm_state_size", "mamba_d_state")
    shape.queries = shape.keys = _get(config, "n_groups", "mamba_n_groups") * key_size
    shape.values = shape.outputs = heads * _get(config, "mamba_head_dim", "mamba_d_head")
    shape.state = key_size * shape.values
    shape.state_products = 2
    _add_recurrent_projections(shape, config, heads, _get(config, "conv_kernel", "mamba_d_conv"))


def _add_recurrent_projections(shape: LayerShape, config: Any, scalars: int, width: int) -> None:
    """Count the projections to the convolution's input, the output gate and each head's scalars, and the output's."""
    shape.convolved = shape.queries + shape.keys + shape.values
    shape.convolution_width = width
    shape.weights += config.hidden_size * (shape.convolved + 2 * shape.outputs + scalars) + shape.convolved * width


def _add_short_convolution(shape: LayerShape, config: Any) -> None:
    shape.convolved = shape.outputs = hidden = config.hidden_size
    shape.convolution_width = _get(config, "conv_L_cache")
    shape.weights += hidden * (4 * hidden + shape.convolution_width)


def _has_experts(config: Any, index: int) -> bool:
    if kinds := getattr(config, "mlp_layer_types", None):
        return kinds[index] == "sparse"
    every = _get(config, "decoder_sparse_step", "interleave_moe_layer_step") or 1
    is_dense = index < _get(config, "first_k_dense_replace", "num_dense_layers") or (index + 1) % every
    return not (is_dense or index in (getattr(config, "mlp_only_layers", None) or ()))


def _add_feed_forward(shape: LayerShape, config: Any, may_have_experts: bool) -> None:
    hidden = _get(config, "hidden_size")
    matrices = 2 if config.model_type in _UNGATED else 3
    inner = _get(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    experts = _get(config, "n_routed_experts", "num_experts", "num_local_experts") * may_have_experts
    if not experts:
        shape.inner = _dense_width(config, inner, shape.shares_keys)
        shape.weights += matrices * hidden * shape.inner
        return
    chosen = _get(config, "num_experts_per_tok", "top_k_experts")
    width = _get(config, "moe_intermediate_size") or inner
    shared = _get(config, "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    shared = shared or _get(config, "n_shared_experts") * width
    if _get(config, "enable_moe_block") or _get(config, "intermediate_size_mlp"):  # A dense MLP runs too.
        shared = inner
    shape.routed = chosen * width
    shape.inner = chosen * (width + hidden) + max(shared, width) + hidden
    gates = experts + bool(_get(config, "shared_expert_intermediate_size"))  # Qwen's shared expert has one too
    shape.weights += hidden * (gates + matrices * (chosen * width + shared))


def _dense_width(config: Any, inner: int, shares_keys: bool) -> int:
    if _get(config, "block_auto_adjust_ff_dim"):  # LFM2 derives the width like this.
        inner = int((config.block_ffn_dim_multiplier or 1) * int(2 * inner / 3))
        return -(-inner // config.block_multiple_of) * config.block_multiple_of
    if shares_keys and _get(config, "use_double_wide_mlp"):
        return 2 * inner
    return _get(config, "intermediate_size_mlp") or inner
