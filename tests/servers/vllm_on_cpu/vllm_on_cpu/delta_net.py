"""Qwen3.5's linear attention, a token at a time. vLLM still chooses, copies and frees the slots of its states."""

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


# vLLM registers this as an operator, whose schema it takes from the names and annotations.
def linear_attention(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    windows, states = layer.kv_cache[:2]
    windows = windows if is_conv_state_dim_first() else windows.mT
    decays = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    bounds = batch.non_spec_query_start_loc.tolist()
    for index in range(batch.num_decodes + batch.num_prefills):
        slot, own = batch.non_spec_state_indices_tensor[index], slice(*bounds[index : index + 2])
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            windows[slot], states[slot] = 0, 0
        inputs = torch.cat([windows[slot], mixed_qkv[own].T], 1)
        windows[slot] = inputs[:, -windows.shape[2] :]
        mixed = F.silu(F.conv1d(inputs, layer.conv1d.weight, groups=len(inputs))).T
        q, k, v = (each[0].float() for each in layer.rearrange_mixed_qkv(mixed.contiguous()))
        core_attn_out[own], states[slot] = delta_rule(q, k, v, decays[own], b[own].sigmoid(), states[slot].float())


def delta_rule(q, k, v, decays, rates, state):
    """The state is [heads, value size, key size]."""
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q * q.shape[2] ** -0.5, k))
    outputs = []
    for query, key, value, decay, rate in zip(q, k, v, decays, rates, strict=True):
        state = state * decay[:, None, None]
        error = value - (state * key[:, None]).sum(-1)
        state = state + (rate[:, None] * error)[..., None] * key[:, None]
        outputs.append((state * query[:, None]).sum(-1))
    return torch.stack(outputs), state
