"""Routes tokens to experts, and balances the experts' load with an auxiliary loss or a bias."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn

from rlcore.batches import to_device
from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.packing import Pack


class Router(nn.Module):
    """Chooses experts as transformers and the rollouts do. Megatron's router scores groups of experts differently."""

    expert_bias: Tensor | None

    def __init__(self, blueprint: Blueprint, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self._config = blueprint.config
        self._options = blueprint.options
        self._groups = blueprint.groups
        count = blueprint.config.num_moe_experts
        self.weight = nn.Parameter(torch.empty(count, self._config.hidden_size, dtype=blueprint.setup.dtype))
        self.register_buffer("expert_bias", torch.zeros(count) if self._config.moe_router_enable_expert_bias else None)
        self.load = torch.zeros(count, dtype=torch.long)  # It counts this rank's tokens since the last update.

    def forward(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Return the routing weights and the mask of chosen experts, both [tokens, experts]."""
        config = self._config
        options = self._options
        dtype = torch.float64 if options.moe_router_dtype == "fp64" else torch.float32
        logits = F.linear(hidden.squeeze(1).to(dtype), self.weight.to(dtype))
        scores = logits.sigmoid() if config.moe_router_score_function == "sigmoid" else logits.softmax(1)
        experts = self._choose(scores.detach())
        if (given := pack.given_experts) is not None and self.layer < config.num_layers:
            experts = torch.where(given[:, self.layer] < 0, experts, given[:, self.layer])
        mask = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, experts, True)
        weights = scores * mask
        if not config.moe_router_pre_softmax:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if not torch.is_grad_enabled() and pack.blueprint.setup.routing_replay:
            pack.chosen[self.layer] = experts.short()
        if torch.is_grad_enabled() and (options.moe_aux_loss_coeff or options.moe_router_bias_update_rate):
            weights = self._balance(weights, scores, mask, pack)
        return weights * (config.moe_router_topk_scaling_factor or 1.0), mask

    def update_bias(self) -> None:
        """Raise the bias of experts that got fewer tokens than the mean, and lower it for those that got more."""
        assert self.expert_bias is not None
        dist.all_reduce(self.load, group=self._groups.tp_dp_cp)
        shortfall = self.load.sum() - self.load * len(self.load)
        self.expert_bias += self._options.moe_router_bias_update_rate * shortfall.sign()

    def _choose(self, scores: Tensor) -> Tensor:
        config = self._config
        scores = scores if self.expert_bias is None else scores + self.expert_bias
        if (config.moe_router_num_groups or 1) > 1:
            grouped = scores.unflatten(1, (config.moe_router_num_groups, -1))
            merits = grouped.topk(2).values.sum(2)
            best = merits.topk(config.moe_router_group_topk, sorted=False).indices
            barred = torch.ones_like(merits, dtype=torch.bool).scatter_(1, best, False)
            scores = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
        return scores.topk(config.moe_router_topk, sorted=False).indices

    def _balance(self, weights: Tensor, scores: Tensor, mask: Tensor, pack: Pack) -> Tensor:
        """Attach DeepSeek-V3's balance loss. It is per sequence, so packing and splitting do not change it."""
        sequences = pack.batch["sequences"]
        count = self._config.num_moe_experts
        loads = mask.new_zeros(len(sequences) + 1, count, dtype=torch.long)  # The last row is for padding.
        loads.index_add_(0, pack.own_sequences, mask.long())
        pack.loads[self.layer] = loads[:-1].sum(0)
        if not self._options.moe_aux_loss_coeff:
            return weights
        dist.all_reduce(loads, group=self._groups.tp_cp)
        lengths = torch.from_numpy(pack.needed).clamp(min=1)
        by_sequence = sequences["trained"] * count / (self._config.moe_router_topk * lengths**2)
        factors = to_device(F.pad(torch.stack([by_sequence, sequences["weight"]]), (0, 1)), pack.device)
        factor, weight = factors[:, pack.own_sequences]
        terms = factor * (scores * loads[pack.own_sequences]).sum(1) / (scores.sum(1) + 1e-20)
        pack.balance_losses[self.layer] = terms.detach().sum()
        scale = pack.weight * self._options.moe_aux_loss_coeff
        return MoEAuxLossAutoScaler.apply(weights, scale * (terms * weight).sum())
