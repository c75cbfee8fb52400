"""Implements a mixture-of-experts layer, whose tokens Megatron's dispatcher sends between the ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor, nn

from rlcore.batches import to_device
from rlcore.contracts import DeviceCapability, supports
from rlcore_megatron.backend import WholeLinear, mlp
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.packing import Pack
from rlcore_megatron.routing import Router


class Mixture(nn.Module):
    """Holds a router, this rank's experts under expert parallelism, and any shared experts."""

    def __init__(self, blueprint: Blueprint, layer: int) -> None:
        super().__init__()
        config = blueprint.config
        groups = blueprint.groups
        own = own_experts(blueprint)
        self.router = Router(blueprint, layer)
        if blueprint.uses_te:
            parts = MLPSubmodules(linear_fc1=te.TEColumnParallelGroupedLinear, linear_fc2=te.TERowParallelGroupedLinear)
            self.experts = TEGroupedMLP(len(own), config, parts, pg_collection=groups)
        else:
            self.experts = _Experts(blueprint)
        shared = config.moe_shared_expert_intermediate_size
        self.shared_experts = mlp(blueprint, shared) if shared else None
        self.shared_expert_gate = (
            WholeLinear(blueprint, config.hidden_size, 1) if config.moe_shared_expert_gate else None
        )
        kind = MoEAlltoAllTokenDispatcher if blueprint.uses_te else _Dispatcher
        self._dispatcher = kind(len(own), list(own), config, groups)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """Send each token to its experts' ranks by all-to-all, and sum the weighted outputs that come back."""
        dispatcher = self._dispatcher
        weights, mask = self.router(hidden, pack)
        # The shared experts are launched first, since the dispatcher waits for the device.
        shared = self.shared_experts(hidden)[0] if self.shared_experts else None
        if self.shared_expert_gate:
            shared = shared * self.shared_expert_gate(hidden)[0].sigmoid()
        arrived = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(hidden, mask, weights))
        outputs = self.experts(*dispatcher.dispatch_postprocess(*arrived))[0]
        mixed = dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(outputs)))
        dispatcher.probs = None  # This would keep the earlier layers' activations alive.
        return mixed if shared is None else mixed + shared


def own_experts(blueprint: Blueprint) -> range:
    """Return the indices of the experts that this expert-parallel rank holds."""
    count = blueprint.config.num_moe_experts // blueprint.groups.ep.size()
    return range(blueprint.groups.ep.rank() * count, (blueprint.groups.ep.rank() + 1) * count)


class _Experts(nn.Module):
    """Runs a rank's experts in two grouped products. Without Transformer Engine, Megatron runs them one by one."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        hidden = blueprint.config.hidden_size
        inner = blueprint.config.moe_ffn_hidden_size // blueprint.groups.expt_tp.size()
        self.linear_fc1 = _GroupedLinear(blueprint, hidden, 2 * inner)
        self.linear_fc2 = _GroupedLinear(blueprint, inner, hidden)
        self._compiled = blueprint.compiled

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        inner = self.linear_fc1(rows, counts)
        if self._compiled:
            inner = weighted_bias_swiglu_impl(inner, None, weights[:, None])
        else:
            gate, up = inner.chunk(2, 1)
            inner = (F.silu(gate) * up * weights[:, None]).to(rows.dtype)
        return self.linear_fc2(inner, counts), None


class _GroupedLinear(nn.Module):
    def __init__(self, blueprint: Blueprint, inputs: int, outputs: int) -> None:
        super().__init__()
        setup = blueprint.setup
        self.weight = nn.Parameter(torch.empty(len(own_experts(blueprint)), outputs, inputs, dtype=setup.dtype))
        is_aligned = inputs % 8 == outputs % 8 == 0
        self._grouped = (
            supports(setup.device, DeviceCapability.GROUPED_MM) and setup.dtype == torch.bfloat16 and is_aligned
        )
        self._fused = blueprint.fused.grouped_mm

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self._fused and len(rows):
            return self._fused(rows, self.weight.mT, to_device(counts.cumsum(0), rows.device))
        if self._grouped and len(rows):
            return torch._grouped_mm(rows, self.weight.mT, to_device(counts.cumsum(0).int(), rows.device))
        return torch.cat(list(map(F.linear, rows.split(counts.tolist()), self.weight.unbind())))


class _Dispatcher(MoEAlltoAllTokenDispatcher):
    def combine_postprocess(self, rows: Tensor) -> Tensor:
        """Sum each token's rows deterministically. Megatron adds them in bf16, and on a GPU in no fixed order."""
        tokens = self.reversed_local_input_permutation_mapping
        return _SumByToken.apply(rows, tokens, self.config.moe_router_topk).view(self.hidden_shape)


class _SumByToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, each: int) -> Tensor:
        ctx.save_for_backward(tokens)
        return rows.index_select(0, tokens.argsort(stable=True)).unflatten(0, (-1, each)).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None
