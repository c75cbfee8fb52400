"""Routing replay: tokens go to given experts, with the weights that the model's own routers give those."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore import UsageError
from rlcore.batches import to_device
from rlcore_fsdp.packing import Ints
from rlcore_fsdp.transformer import Transformer

_Output = tuple[Tensor, Tensor, Tensor]  # of a router: logits, weights, experts
_SCORES = ("softmax", "sigmoid", "given")  # Gemma 4's router returns probabilities in place of logits


class Routers:
    """Finds a model's MoE routers and the rule by which they weight experts, so that a routing can be replayed."""

    def __init__(self, transformer: Transformer, key: str, keeps_logits: bool = False) -> None:
        self._device = transformer.device
        layers = transformer.layers.modules
        self._routers: dict[int, Any] = {
            index: module
            for index, layer in enumerate(layers)
            for module in layer.modules()
            if type(module).__name__.endswith("Router")
        }
        seen: list[tuple[Any, _Output]] = []
        with ExitStack() as hooks, torch.no_grad():
            for router in self._routers.values():
                hooks.enter_context(router.register_forward_hook(lambda module, _, out: seen.append((module, out))))
            transformer.padded(torch.arange(2, 10, device=self._device)[None])
        rules = [rule for rule in itertools.product(_SCORES, (False, True)) if all(_fits(*s, *rule) for s in seen)]
        if not (seen and rules and transformer.packs):
            raise UsageError(
                f"engine=fsdp cannot follow the routing of {type(transformer.model).__name__}: it needs a model that "
                f"can be packed, with softmax or sigmoid routers. Unset {key}."
            )
        self._shape = (len(layers), seen[0][1][2].shape[1])
        for router in self._routers.values():
            router.rule = rules[0]
            router.keeps_logits = keeps_logits

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Replay the routing only inside this context, since a rollout may share the model."""
        with ExitStack() as hooks:
            for router in self._routers.values():
                router.forward = functools.partial(_replay, router)
                hooks.callback(delattr, router, "forward")
                hooks.callback(vars(router).pop, "logits", None)
            yield

    def replay(self, routes: Sequence[np.ndarray], paths: Sequence[Ints], size: int, share: slice) -> None:
        """Set the experts for the next forward pass and its recomputation, on `share` of a tree of `size` tokens."""
        by_node = np.full((size, *self._shape), -1, np.int16)
        for route, path in zip(routes, paths, strict=False):
            by_node[path] = route
        given = to_device(by_node[share], self._device)
        for index, router in self._routers.items():
            router.given = given[:, index].long()
            torch._dynamo.maybe_mark_dynamic(router.given, 0)

    def chosen(self) -> Tensor:
        """Return the experts of the last forward pass, [tokens, layers, top-k], with -1 in dense layers."""
        dense = torch.full_like(next(iter(self._routers.values())).chosen, -1)
        return torch.stack([self._routers[i].chosen if i in self._routers else dense for i in range(self._shape[0])], 1)

    def scores_and_choices(self) -> tuple[Tensor, Tensor]:
        """Return the last forward pass's scores, with their gradient, and its experts, stacked over the MoE layers."""
        routers = self._routers.values()
        scores = [_scores(router.logits, router.rule[0]) for router in routers]
        return torch.stack(scores), torch.stack([router.chosen for router in routers])


def routed_keys(sequences: Sequence[np.ndarray], routes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a hash of each token with its experts, since equal tokens with different experts cannot be shared."""
    factors = np.random.default_rng(0).integers(2**63, size=routes[0][0].size) | 1
    return [ids + route.reshape(len(ids), -1) @ factors for ids, route in zip(sequences, routes, strict=True)]


def _replay(router: Any, *args: Any) -> _Output:
    logits, weights, own = type(router).forward(router, *args)
    router.chosen = experts = torch.where(router.given < 0, own, router.given)
    if router.keeps_logits:
        router.logits = logits
    return logits, _weights(router, logits, experts, *router.rule).to(weights.dtype), experts


def _scores(logits: Tensor, kind: str) -> Tensor:
    scores = logits.float()
    if kind == "given":
        return scores
    return scores.sigmoid() if kind == "sigmoid" else scores.softmax(-1)


def _weights(router: Any, logits: Tensor, experts: Tensor, kind: str, normalised: bool) -> Tensor:
    scores = _scores(logits, kind).gather(1, experts)
    if normalised:
        scores = scores / (scores.sum(1, keepdim=True) + 1e-20)
    if hasattr(router, "per_expert_scale"):
        scores = scores * router.per_expert_scale.expand_as(logits).gather(1, experts)
    return scores * getattr(router, "routed_scaling_factor", 1.0)


def _fits(router: Any, output: Any, kind: str, normalised: bool) -> bool:
    if not (isinstance(output, tuple) and len(output) == 3 and output[2].dtype == torch.long):
        return False
    logits, weights, experts = output
    found = _weights(router, logits, experts, kind, normalised)
    return torch.allclose(found, weights.float(), rtol=1e-5 + torch.finfo(weights.dtype).eps)
