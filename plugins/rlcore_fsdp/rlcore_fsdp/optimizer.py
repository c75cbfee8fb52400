"""AdamW on fp32 master weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from rlcore.config import OptimConfig


class Optimizer:
    def __init__(self, masters: Iterable[Tensor], config: OptimConfig) -> None:
        self.masters, self.config = list(masters), config
        groups = [
            {"params": [master for master in self.masters if master.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [master for master in self.masters if master.ndim < 2], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)

    def step(self, lr: float) -> float:
        """Returns the gradient's norm, and applies the gradient only if that is finite."""
        norm = torch.nn.utils.get_total_norm([master.grad for master in self.masters if master.grad is not None])
        if math.isfinite(value := norm.item()):
            if 0 < self.config.clip_grad < value:
                torch.nn.utils.clip_grads_with_norm_(self.masters, self.config.clip_grad, norm)
            for group in self.adam.param_groups:
                group["lr"] = lr
            self.adam.step()
        self.adam.zero_grad()
        return value


class MasterWeights:
    """Lowers a model's parameters to the compute dtype, and keeps them and their summed gradients in fp32."""

    def __init__(self, model: torch.nn.Module, dtypes: dict[str, torch.dtype]) -> None:
        self.by_name: dict[str, Tensor] = {}
        self._masters: dict[Tensor, Tensor] = {}  # of the lowered parameters
        for name, parameter in model.named_parameters():
            lowered = dtypes[name] != parameter.dtype
            if parameter.requires_grad:
                self.by_name[name] = parameter.detach() if lowered else parameter
                if lowered:
                    self._masters[parameter] = self.by_name[name]
                    parameter.register_post_accumulate_grad_hook(self._accumulate)
            parameter.data = parameter.data.to(dtypes[name])

    @torch.no_grad()
    def copy_to_model(self) -> None:
        if self._masters:
            torch._foreach_copy_(list(self._masters), list(self._masters.values()))

    def _accumulate(self, parameter: Tensor) -> None:
        master, gradient = self._masters[parameter], parameter.grad
        if gradient is not None:
            master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
            parameter.grad = None
