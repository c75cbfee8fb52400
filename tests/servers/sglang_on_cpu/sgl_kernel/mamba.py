"""Qwen3.5's linear attention, a token at a time. SGLang still chooses, copies and frees the slots of its states."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def causal_conv1d_fn_cpu(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """`x` is [channels, tokens]."""
    conv_states[cache_indices[~has_initial_state]] = 0
    outputs = []
    for slot, (start, stop) in zip(cache_indices, pairwise(query_start_loc.tolist()), strict=True):
        inputs = torch.cat([conv_states[slot].to(x.dtype), x[:, start:stop]], 1)
        conv_states[slot] = inputs[:, -conv_states.shape[2] :]
        outputs.append(F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(x))))
    return torch.cat(outputs, 1).T.contiguous().T


def causal_conv1d_update_cpu(x, conv_states, weight, bias, activation, conv_state_indices):
    """`x` is [sequences, channels]."""
    inputs = torch.cat([conv_states[conv_state_indices].to(x.dtype), x[..., None]], 2)
    conv_states[conv_state_indices] = inputs[..., 1:].to(conv_states.dtype)
    return F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(weight)))[..., 0]


def chunk_gated_delta_rule_cpu(*, q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """A state is [heads, value size, key size]."""
    q, k = (each[0] * (each[0].float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[1], 1) for each in (q * q.shape[2] ** -0.5, k))
    output = torch.empty_like(v)
    for slot, bounds in zip(initial_state_indices, pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot].float()
        for token in range(*bounds):
            state = state * g[0, token, :, None, None].exp()
            error = v[0, token] - (state * k[token, :, None]).sum(-1)
            state = state + (beta[0, token, :, None] * error)[..., None] * k[token, :, None]
            output[0, token] = (state * q[token, :, None]).sum(-1)
        initial_state[slot] = state
    return output, None, None
