"""A model's weights on one device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rlcore_fsdp.loading import Loader


class LocalWeights:
    """Parameters in the compute dtype. Those that train have a master, and a summed gradient, in fp32."""

    loss_scale = 1

    def __init__(self, loader: Loader) -> None:
        self._masters: dict[Tensor, Tensor] = {}  # of the parameters that are not their own
        for parameter in loader.model.parameters():
            dtype = parameter.dtype
            loader.fill(parameter, torch.float32 if parameter.requires_grad else dtype)
            if parameter.dtype != dtype:
                self._masters[parameter] = parameter.detach()
                parameter.data = parameter.data.to(dtype)
                # Not a method: the collector cannot see a cycle through such a hook, and would never free the weights.
                parameter.register_post_accumulate_grad_hook(functools.partial(_accumulate, self._masters[parameter]))
        self._names = loader.names
        self._stored = stored = loader.names.tensors(loader.model)
        self.state = {name: self._masters.get(tensor, tensor) for name, tensor in stored.items()}
        self.trained = {name: self.state[name] for name, tensor in stored.items() if tensor.requires_grad}

    def run(self, forward: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return forward()

    def weight(self, name: str) -> Tensor:
        return self.state[name] if self._names.keeps_dtype(name) else self._stored[name]

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def add_over_shards(self, value: Tensor) -> Tensor:
        return value

    def most(self, count: int) -> int:
        return count

    @torch.no_grad()
    def masters_changed(self) -> None:
        if self._masters:
            torch._foreach_copy_(list(self._masters), list(self._masters.values()))


def _accumulate(master: Tensor, parameter: Tensor) -> None:
    if (gradient := parameter.grad) is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
        parameter.grad = None
