"""The fused operators that Qwen3.5 calls on a CPU."""

import torch
import torch.nn.functional as F

from sgl_kernel.mamba import chunk_gated_delta_rule_cpu


def gates(log_rate, a, b, bias):
    return (-log_rate.exp() * F.softplus(a.float() + bias))[None], b.sigmoid()[None]


def decode(*, A_log, a, b, dt_bias, initial_state_source, **others):
    g, beta = gates(A_log, a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(g=g, beta=beta, initial_state=initial_state_source, **others)[0]


def split_projections(qkvz, ba, key_heads, value_heads, key_size, value_size):
    qkv, z = qkvz.tensor_split([-value_heads * value_size], 1)
    return qkv.contiguous(), z.unflatten(1, (value_heads, -1)).contiguous(), *ba.chunk(2, 1)


def norm(values, weight, eps):
    return F.rms_norm(values.reshape(-1, len(weight)), weight.shape, 1 + weight, eps)


def norms(q, k, q_weight, k_weight, eps, head_size):
    return norm(q, q_weight, eps), norm(k, k_weight, eps)


def norms_and_gate(q_and_gate, k, q_weight, k_weight, eps, head_size, heads):
    q, gate = q_and_gate.unflatten(1, (heads, -1)).chunk(2, -1)
    return *norms(q, k, q_weight, k_weight, eps, head_size), gate.contiguous()


OPERATORS = {
    "gdn_gating": gates,
    "sigmoid_gating_delta_rule_update": decode,
    "qkvzba_split_reshape_cat_contiguous": split_projections,
    "qk_gemma_rmsnorm": norms,
    "qk_gemma_rmsnorm_with_gate": norms_and_gate,
    "sigmoid_mul": lambda values, gate: values.mul_(torch.sigmoid(gate).view_as(values)),
}
