"""Estimates how many tokens a micro-batch can hold."""

import math
from collections.abc import Sequence

from torch import Tensor

from rlcore import model
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.estimating import activations_per_token


def token_budget(blueprint: Blueprint, tensors: Sequence[Tensor]) -> int:
    """Return the number of tokens whose activations fit into free memory, once this rank's `tensors` are loaded."""
    setup, groups = blueprint.setup, blueprint.groups
    free = setup.device.memory()[0] - sum(4 * tensor.numel() for tensor in tensors if tensor.requires_grad)
    if blueprint.options.param_offload:
        free -= sum(tensor.nbytes for tensor in tensors)
    if setup.beside_rollout:  # The rollout may keep its weights, or an even share of a model too large for that.
        whole = sum(math.prod(tensor.shape) for tensor in blueprint.files.tensors.values()) * setup.dtype.itemsize
        free -= whole if whole < free / 2 else whole // (groups.tp_dp_cp.size() * groups.pp.size())
    return model.token_budget(free, activation_bytes(blueprint), blueprint.device.type == "cpu") * groups.cp.size()


def activation_bytes(blueprint: Blueprint) -> float:
    """Return the bytes of activations that one token takes on this rank."""
    setup = blueprint.setup
    values = activations_per_token(vars(blueprint.config), blueprint.options, bool(setup.optim), blueprint.uses_te)
    return values * setup.dtype.itemsize
