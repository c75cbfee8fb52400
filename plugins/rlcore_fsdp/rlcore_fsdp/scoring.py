"""From a micro-batch to the log-probabilities and entropy, or the values, of its trained tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from rlcore import RunError
from rlcore.batches import media_of, targets_of, to_device
from rlcore.episodes import Media
from rlcore.logprobs import from_logits, logprobs_and_entropy
from rlcore_fsdp.attention import Attention
from rlcore_fsdp.encoder import MediaInputs, text_marks
from rlcore_fsdp.names import ValueHead
from rlcore_fsdp.packing import Ints, pack
from rlcore_fsdp.routing import Routers, routed_keys
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.ulysses import Ulysses


@dataclass
class Scorer:
    transformer: Transformer
    attention: Any  # a kind from tree_attention
    compiled: bool
    recomputed: bool
    ulysses: Ulysses | None
    most: Callable[[int], int]  # of all the ranks that share the weights
    routers: Routers | None = None

    @property
    def compiles_layers(self) -> bool:
        can = self.transformer.packs and self.transformer.is_static and getattr(self.attention, "compiles", False)
        return self.compiled and can and not self.ulysses

    def __call__(self, batch: TensorDict) -> dict[str, Tensor]:
        transformer = self.transformer
        bounds = batch["sequences", "length"].numpy().cumsum()[:-1]
        ids, trained = batch["tokens", "ids"].numpy(), batch["tokens", "trained"].numpy()
        # A token is predicted from the one before it, so nothing after a sequence's last such token is needed.
        sources, media, self._places = [], [], []
        parts = np.split(np.arange(len(ids)), bounds), np.split(trained, bounds)
        for places, mask, given in zip(*parts, media_of(batch) or [()], strict=True):
            if mask.any():
                sources.append(np.flatnonzero(mask) - 1)
                self._places.append(places[: sources[-1][-1] + 1])
                media.append([each for each in given if each.start <= sources[-1][-1]])
        inputs = [ids[places] for places in self._places]
        experts = batch["tokens", "experts"].numpy() if "experts" in batch["tokens"] else None
        routes = [] if experts is None else [experts[places] for places in self._places]
        # Sharded ranks must run the model equally often, if only on nothing.
        for _ in range(len(inputs), 1 if transformer.packs else max(self.most(len(inputs)), 1)):
            inputs.append(np.zeros(2, np.int32))
            sources.append(np.zeros(0, np.int64))
            media.append([])
        if any(media) and not transformer.encoder:
            raise RunError("A model of text was given images. Give every role a vision-language model.")
        packs = transformer.packs
        states, own = self._packed(inputs, sources, routes, media) if packs else self._alone(inputs, sources)

        if isinstance(head := transformer.model.get_output_embeddings(), ValueHead):
            outputs = {"values": F.linear(states.float(), head.weight.float(), head.bias.float()).sum(1)}
        else:
            targets = targets_of(batch, own, transformer.device)
            logprobs, entropy = (
                logprobs_and_entropy(states, transformer.head, targets, self.compiled)
                if transformer.has_plain_head
                else from_logits(states, targets)
            )
            outputs = {"logprobs": logprobs, "entropy": entropy}
        if not self.ulysses:
            return outputs
        owned, count = to_device(own, transformer.device), len(batch["trained"])
        return {name: self.ulysses.joined(values, owned, count) for name, values in outputs.items()}

    def chosen_experts(self, batch: TensorDict) -> Tensor:
        """In the call just made, for every token of its micro-batch."""
        assert self.routers
        by_node = self.routers.chosen()
        by_node = (self.ulysses.gathered(by_node) if self.ulysses else by_node).to("cpu", torch.int16)
        chosen = by_node.new_full((len(batch["tokens"]), *by_node.shape[1:]), -1)
        for places, path in zip(self._places, self._paths, strict=False):
            chosen[places] = by_node[path]
        return chosen

    def _packed(
        self, inputs: list[np.ndarray], sources: list[np.ndarray], routes: list[np.ndarray], media: list[list[Media]]
    ) -> tuple[Tensor, np.ndarray]:
        """The states of the trained tokens that this rank predicts, and which those are."""
        device, ulysses = self.transformer.device, self.ulysses
        ranks, rank = (ulysses.size, ulysses.rank) if ulysses else (1, 0)
        kind, keys = self.attention, inputs
        features, marks = self._encoded(inputs, media)
        if marks:  # equal tokens of different images differ
            keys = [np.where(own[:, 0] < 0, ids, ~own[:, 0]) for ids, own in zip(inputs, marks, strict=True)]
        tree, self._paths = pack(inputs, routed_keys(keys, routes) if routes else keys)
        tree = tree.padded(kind.padded_size(len(tree), ranks))

        def layout(window: int | None) -> Attention:
            return ulysses.attention(kind(tree, device, window)) if ulysses else kind(tree, device, window)

        size = len(tree) // ranks
        share = slice(rank * size, (rank + 1) * size)
        ids, positions = to_device(tree.ids[share], device), to_device(tree.positions[share], device)
        if self.routers:
            self.routers.replay(routes, self._paths, len(tree), share)
        seen = None
        if features is not None:
            by_node = text_marks(tree.positions)
            by_node[np.concatenate(self._paths)] = np.concatenate(marks)
            seen = MediaInputs.of(by_node[share], features)
        hidden = self.transformer.packed(ids, positions, layout, self.compiles_layers, self.recomputed, seen)
        nodes = np.concatenate([path[source] for path, source in zip(self._paths, sources, strict=True)])
        own = np.flatnonzero(nodes // size == rank)
        return F.embedding(to_device(nodes[own] % size, device), hidden), own  # indexing adds in no fixed order

    def _encoded(self, inputs: list[np.ndarray], media: list[list[Media]]) -> tuple[Tensor | None, list[Ints]]:
        """All ranks run the encoder or none does, so in any layout it has a gradient just if a batch has an image."""
        if not ((encoder := self.transformer.encoder) and self.most(int(any(media)))):
            return None, []
        items, marks = encoder.mark(inputs, media)
        return encoder.features(items, self.ulysses, self.recomputed), marks

    def _alone(self, inputs: list[np.ndarray], sources: list[np.ndarray]) -> tuple[Tensor, np.ndarray]:
        device = self.transformer.device
        states = [self.transformer.alone(to_device(ids, device).long(), self.recomputed) for ids in inputs]
        joined = torch.cat([each[to_device(source, device)] for each, source in zip(states, sources, strict=True)])
        return joined, np.arange(len(joined))
