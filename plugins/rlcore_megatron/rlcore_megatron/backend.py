"""Builds the parts of a layer from Transformer Engine's modules, or from megatron-core's own."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor, nn

from rlcore_megatron.blueprint import Blueprint


class WholeLinear(nn.Linear):
    """This linear layer is replicated on every tensor-parallel rank, and applied to that rank's tokens."""

    def __init__(self, blueprint: Blueprint, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias, dtype=blueprint.setup.dtype)

    def reset_parameters(self) -> None:
        """Skip initialisation, since the weights come from the files."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        """Return the output and None, since Megatron's layers return an output and a bias to add."""
        return super().forward(hidden), None


class _ZeroCentredNorm(nn.RMSNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        """Scale by 1 + weight, in fp32, since bf16 would round a small weight away."""
        return F.rms_norm(hidden.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(hidden.dtype)


def column_linear(blueprint: Blueprint, inputs: int, outputs: int, bias: bool = False) -> nn.Module:
    """Return a column-parallel layer, from this rank's tokens to its share of the features for all tokens."""
    return _kinds(blueprint)[0](inputs, outputs, bias=bias, gather_output=False, **_common(blueprint))


def row_linear(blueprint: Blueprint, inputs: int, outputs: int) -> nn.Module:
    """Return a row-parallel layer, from this rank's share of the features for all tokens to its own tokens."""
    return _kinds(blueprint)[1](inputs, outputs, bias=False, input_is_parallel=True, **_common(blueprint))


def mlp(blueprint: Blueprint, size: int) -> nn.Module:
    """Return Megatron's tensor-parallel gated MLP, with `size` hidden units."""
    config = copy.copy(blueprint.config)
    config.ffn_hidden_size = size  # The second layer takes its size from the config.
    first, second = _kinds(blueprint)
    parts = MLPSubmodules(linear_fc1=first, linear_fc2=second)
    return MLP(config, parts, ffn_hidden_size=size, tp_group=blueprint.groups.tp)


def norm(blueprint: Blueprint, size: int, eps: float | None = None) -> nn.Module:
    """Return an RMSNorm in the compute dtype, with the model's epsilon unless `eps` is given."""
    kind = _ZeroCentredNorm if blueprint.config.layernorm_zero_centered_gamma else nn.RMSNorm
    return kind(size, eps or blueprint.config.layernorm_epsilon, dtype=blueprint.setup.dtype)


def vocabulary_table(blueprint: Blueprint) -> Any:
    """Return a vocabulary-parallel embedding, padded so that every tensor-parallel rank has equally many rows."""
    config, group = blueprint.config, blueprint.groups.tp
    size = -(-blueprint.files.config.vocab_size // group.size()) * group.size()
    settings = {"init_method": config.init_method, "config": config, "tp_group": group}
    table = tensor_parallel.VocabParallelEmbedding(size, config.hidden_size, reduce_scatter_embeddings=True, **settings)
    torch.nn.init.zeros_(table.weight)
    return table


def _kinds(blueprint: Blueprint) -> tuple[Any, Any]:
    if blueprint.uses_te:
        return te.TEColumnParallelLinear, te.TERowParallelLinear
    return tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear


def _common(blueprint: Blueprint) -> dict[str, Any]:
    config = blueprint.config
    settings = {"init_method": config.init_method, "skip_bias_add": False, "is_expert": False}
    return settings | {"config": config, "tp_group": blueprint.groups.tp}
