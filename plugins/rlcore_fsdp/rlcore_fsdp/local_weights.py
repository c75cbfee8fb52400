"""Holds a model's weights on one device, without FSDP."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore_fsdp.joined import are_side_by_side, joined
from rlcore_fsdp.loading import Loader


class LocalWeights:
    """Keeps parameters in the compute dtype, and an fp32 master weight and gradient for each one that trains."""

    loss_scale = 1
    has_inner_units = False

    def __init__(self, loader: Loader) -> None:
        self._masters: dict[Tensor, Tensor] = {}  # A parameter that is already fp32 is its own master, and is not here.
        for parameter in loader.model.parameters():
            dtype = parameter.dtype
            loader.fill(parameter, torch.float32 if parameter.requires_grad else dtype)
            if parameter.dtype != dtype:
                self._masters[parameter] = parameter.detach()
                parameter.data = parameter.data.to(dtype)
                parameter.master = self._masters[parameter]
                # With a method as the hook, the garbage collector would miss the cycle and never free the weights.
                parameter.register_post_accumulate_grad_hook(functools.partial(_accumulate, self._masters[parameter]))
        self._names = loader.names
        self._stored = stored = loader.names.tensors(loader.model)
        self.state = {name: self._masters.get(tensor, tensor) for name, tensor in stored.items()}
        self.trained = {name: self.state[name] for name, tensor in stored.items() if tensor.requires_grad}

    def run(self, forward: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Call `forward` directly, since no weight has to be gathered."""
        return forward()

    def before_backward(self, is_last: bool) -> None:
        """Do nothing, since there is no collective to put off."""

    def gradient(self, name: str) -> Tensor | None:
        """Return a trained weight's fp32 gradient so far."""
        return self.trained[name].grad

    def take_gradients(self) -> dict[str, Tensor]:
        """Return the fp32 gradients, and leave the weights without any."""
        gradients = {name: master.grad for name, master in self.trained.items() if master.grad is not None}
        for name in gradients:
            self.trained[name].grad = None
        return gradients

    def weight(self, name: str) -> Tensor:
        """Return a weight in the dtype in which it is synced and saved."""
        return self.state[name] if self._names.keeps_dtype(name) else self._stored[name]

    def whole(self, tensor: Tensor) -> Tensor:
        """Return the tensor unchanged, since it is not sharded."""
        return tensor

    def all_reduce_sum(self, value: Tensor) -> Tensor:
        """Return the value unchanged, since there is only one shard."""
        return value

    def all_reduce_max(self, count: int) -> int:
        """Return the count unchanged, since there is only one rank."""
        return count

    @torch.no_grad()
    def masters_changed(self) -> None:
        """Copy the fp32 master weights into the parameters."""
        if self._masters:
            torch._foreach_copy_(list(self._masters), list(self._masters.values()))


def masters_of(parameters: Sequence[Any]) -> list[Tensor]:
    """Return the parameters' fp32 master weights, or nothing unless LocalWeights keeps one for each."""
    return [each.master for each in parameters] if all(hasattr(each, "master") for each in parameters) else []


def summed_gradient(masters: Sequence[Tensor]) -> Tensor | None:
    """Return the masters' gradients as one tensor, to which a backward pass can add in place.

    If they have no gradients yet, these start as zeros. The result is None if the gradients are not side by side.
    """
    if not masters:
        return None
    if gradients := [master.grad for master in masters if master.grad is not None]:
        return joined(gradients) if len(gradients) == len(masters) and are_side_by_side(gradients) else None
    sizes = [len(master) for master in masters]
    total = masters[0].new_zeros(sum(sizes), *masters[0].shape[1:])
    for master, part in zip(masters, total.split(sizes), strict=True):
        master.grad = part
    return total


def _accumulate(master: Tensor, parameter: Tensor) -> None:
    if (gradient := parameter.grad) is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
        parameter.grad = None
