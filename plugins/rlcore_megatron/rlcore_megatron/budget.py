"""How many tokens a micro-batch can hold."""

import math
from collections.abc import Sequence

from torch import Tensor

from rlcore import model
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.estimating import values_a_token


def token_budget(blueprint: Blueprint, tensors: Sequence[Tensor]) -> int:
    """Once this rank's `tensors` are loaded."""
    setup, groups = blueprint.setup, blueprint.groups
    free = setup.device.memory()[0] - sum(4 * tensor.numel() for tensor in tensors if tensor.requires_grad)
    free -= sum(tensor.nbytes for tensor in tensors) if blueprint.options.param_offload else 0
    if setup.beside_rollout:  # which may keep its weights, or an even share of a model too large for that
        whole = sum(math.prod(tensor.shape) for tensor in blueprint.files.tensors.values()) * setup.dtype.itemsize
        free -= whole if whole < free / 2 else whole // (groups.tp_dp_cp.size() * groups.pp.size())
    return model.token_budget(free, activation_bytes(blueprint), blueprint.device.type == "cpu") * groups.cp.size()


def activation_bytes(blueprint: Blueprint) -> float:
    setup = blueprint.setup
    values = values_a_token(vars(blueprint.config), blueprint.options, bool(setup.optim), blueprint.uses_te)
    return values * setup.dtype.itemsize
