"""How many tokens a micro-batch can hold."""

import math
from collections.abc import Sequence

from torch import Tensor

from rlcore import memory
from rlcore_megatron.blueprint import Blueprint


def token_budget(blueprint: Blueprint, tensors: Sequence[Tensor]) -> int:
    """Once this rank's `tensors` are loaded."""
    setup, groups = blueprint.setup, blueprint.groups
    free = setup.device.memory()[0] - sum(4 * tensor.numel() for tensor in tensors if tensor.requires_grad)
    free -= sum(tensor.nbytes for tensor in tensors) if blueprint.options.param_offload else 0
    if setup.beside_rollout:  # which may keep its weights, or an even share of a model too large for that
        whole = sum(math.prod(tensor.shape) for tensor in blueprint.files.tensors.values()) * setup.dtype.itemsize
        free -= whole if whole < free / 2 else whole // (groups.tp_dp_cp.size() * groups.pp.size())
    return memory.token_budget(free, activation_bytes(blueprint), blueprint.device.type == "cpu") * groups.cp.size()


def activation_bytes(blueprint: Blueprint) -> float:
    """For each of a context-parallel rank's tokens. A pipeline's first rank has all layers' worth in flight."""
    config, options = blueprint.config, blueprint.options
    hidden, inner, layers = config.hidden_size, config.ffn_hidden_size, config.num_layers
    if config.num_moe_experts:
        routed = config.moe_ffn_hidden_size + hidden * options.expert_tensor_parallel_size // 2
        inner = config.moe_router_topk * routed + (config.moe_shared_expert_intermediate_size or 0)
    size = config.qk_head_dim + config.qk_pos_emb_head_dim if config.multi_latent_attention else config.kv_channels
    gathered = 0 if blueprint.uses_te else 2 * (options.context_parallel_size - 1) * config.num_query_groups
    layer = 6 * hidden + (6 * config.num_attention_heads + gathered) * size + 5 * inner  # kept for the backward pass
    recomputed = options.activation_checkpointing or not blueprint.setup.optim
    values = layers * hidden + 2 * layer if recomputed else (layers + 1) * layer
    return values * blueprint.setup.dtype.itemsize / options.tensor_model_parallel_size
