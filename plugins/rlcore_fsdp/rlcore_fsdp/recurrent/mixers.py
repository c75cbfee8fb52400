"""Implements the forward passes of recurrent layers over a packed row.

transformers' own would run one recurrence over the whole row, from each sequence into the next. These use the same
parameters and submodules, and leave the two operations that cross tokens to a Recurrence, which knows the layout.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Recurrence(Protocol):
    """A recurrence computes the operations that cross tokens, without mixing the sequences of a packed row."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve each channel causally. The inputs are [tokens, channels], and the weight is [channels, width]."""

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor | None) -> Tensor:
        """Compute linear attention with a decaying state, under the delta rule if there are betas.

        Queries, keys and values are [tokens, heads, size]. The other two are [tokens, heads].
        """


def install(layer: nn.Module) -> list[Any]:
    """Patch and return the layer's recurrent mixers. Each then runs on its `recurrence`, unless that is None."""
    mixers: list[Any] = [module for module in layer.modules() if _can_pack(module)]
    for mixer in mixers:
        mixer.recurrence = None
        mixer.forward = MethodType(_forward, mixer)
    return mixers


def _can_pack(module: nn.Module) -> bool:
    return type(module).__name__ in _FORWARDS and getattr(module, "activation", "silu") in ("silu", "swish")


def _forward(mixer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if mixer.recurrence is None:
        return type(mixer).forward(mixer, hidden_states, *args, **kwargs)
    return _FORWARDS[type(mixer).__name__](mixer, hidden_states)[None]


def _convolve(mixer: Any, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
    out = mixer.recurrence.convolve(inputs, convolution.weight[:, 0])
    return out if convolution.bias is None else out + convolution.bias


def _short_convolution(mixer: Any, states: Tensor) -> Tensor:
    input_gate, output_gate, inputs = mixer.in_proj(states)[0].chunk(3, 1)
    return mixer.out_proj(output_gate * _convolve(mixer, mixer.conv, input_gate * inputs))


def _qwen3_5(mixer: Any, states: Tensor) -> Tensor:
    projections = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
    return _gated_delta_net(mixer, *(projection(states)[0] for projection in projections))


def _qwen3_next(mixer: Any, states: Tensor) -> Tensor:
    parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(states), mixer.in_proj_ba(states))
    queries, keys, values, gate, strengths, rates = (part[0].flatten(1) for part in parts)
    return _gated_delta_net(mixer, torch.cat([queries, keys, values], 1), gate, strengths, rates)


def _gated_delta_net(mixer: Any, joined: Tensor, gate: Tensor, strengths: Tensor, rates: Tensor) -> Tensor:
    """Apply the layer of Yang et al., 2024, "Gated Delta Networks"."""
    joined = F.silu(_convolve(mixer, mixer.conv1d, joined))
    queries, keys, values = joined.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    queries = _unit_heads(queries, mixer.head_k_dim) * mixer.head_k_dim**-0.5
    keys = _unit_heads(keys, mixer.head_k_dim)
    values = values.unflatten(1, (-1, mixer.head_v_dim))
    log_decays = -mixer.A_log.float().exp() * F.softplus(rates.float() + mixer.dt_bias)
    out = mixer.recurrence.scan(
        queries.to(values.dtype), keys.to(values.dtype), values, log_decays, strengths.sigmoid()
    )
    return mixer.out_proj(mixer.norm(out, gate.unflatten(1, (-1, mixer.head_v_dim))).flatten(1))


def _unit_heads(joined: Tensor, size: int) -> Tensor:
    heads = joined.unflatten(1, (-1, size)).float()
    return heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()


def _mamba2(mixer: Any, states: Tensor) -> Tensor:
    """Apply Mamba 2 (Dao and Gu, 2024), whose B and C are linear attention's keys and queries."""
    gate, joined, steps = mixer.in_proj(states)[0].split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], 1)
    joined = F.silu(_convolve(mixer, mixer.conv1d, joined))
    key_width = mixer.n_groups * mixer.ssm_state_size
    inputs, keys, queries = joined.split([mixer.intermediate_size, key_width, key_width], 1)
    inputs = inputs.unflatten(1, (mixer.num_heads, -1))
    keys = keys.unflatten(1, (mixer.n_groups, -1))
    queries = queries.unflatten(1, (mixer.n_groups, -1))
    steps = F.softplus(steps.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    values = (inputs * steps[..., None]).to(inputs.dtype)
    out = mixer.recurrence.scan(queries, keys, values, -mixer.A_log.float().exp() * steps, None)
    out = out.float() + mixer.D[:, None] * inputs.float()
    return mixer.out_proj(mixer.norm(out.flatten(1), gate).to(states.dtype))


# These are matched by class name, since related models differ in ways that a trial in bf16 would not show.
_FORWARDS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "NemotronHMamba2Mixer": _mamba2,
    "BambaMixer": _mamba2,
    "GraniteMoeHybridMambaLayer": _mamba2,
    "Mamba2Mixer": _mamba2,
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
    "Lfm3ShortConv": _short_convolution,
}
