"""From a micro-batch to the log-probabilities and entropy of its trained tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import per_token, to_device
from rlcore.logprobs import Targets, from_logits, logprobs_and_entropy
from rlcore_fsdp.attention import Attention
from rlcore_fsdp.packing import pack
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.tree_attention import BlockedAttention, FlexAttention
from rlcore_fsdp.ulysses import Ulysses


@dataclass
class Scorer:
    transformer: Transformer
    flex: bool
    compiled: bool
    recomputed: bool
    ulysses: Ulysses | None
    most: Callable[[int], int]  # of all the ranks that share the weights

    def __call__(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        transformer = self.transformer
        bounds = batch["sequences", "length"].numpy().cumsum()[:-1]
        ids, trained = batch["tokens", "ids"].numpy(), batch["tokens", "trained"].numpy()
        # A token is predicted from the one before it, so nothing after a sequence's last such token is needed.
        inputs, sources = [], []
        for sequence, mask in zip(np.split(ids, bounds), np.split(trained, bounds), strict=True):
            if mask.any():
                sources.append(np.flatnonzero(mask) - 1)
                inputs.append(sequence[: sources[-1][-1] + 1])
        # Sharded ranks must run the model equally often, if only on nothing.
        for _ in range(len(inputs), 1 if transformer.packs else max(self.most(len(inputs)), 1)):
            inputs.append(np.zeros(2, np.int32))
            sources.append(np.zeros(0, np.int64))
        states, own = self._packed(inputs, sources) if transformer.packs else self._alone(inputs, sources)

        targets = self._targets(batch, ids[trained], own)
        outputs = (
            logprobs_and_entropy(states, transformer.head, targets, self.compiled)
            if transformer.has_plain_head
            else from_logits(states, targets)
        )
        if not self.ulysses:
            return outputs
        places = to_device(np.flatnonzero(own), transformer.device)
        return self.ulysses.joined(outputs[0], places, len(own)), self.ulysses.joined(outputs[1], places, len(own))

    def _packed(self, inputs: list[np.ndarray], sources: list[np.ndarray]) -> tuple[Tensor, np.ndarray]:
        """The states of the trained tokens that this rank predicts, and which those are."""
        device, ulysses = self.transformer.device, self.ulysses
        ranks, rank = (ulysses.size, ulysses.rank) if ulysses else (1, 0)
        kind = FlexAttention if self.flex else BlockedAttention
        tree, paths = pack(inputs)
        tree = tree.padded(kind.padded_size(len(tree), ranks))

        def layout(window: int | None) -> Attention:
            return ulysses.attention(kind(tree, device, window)) if ulysses else kind(tree, device, window)

        size = len(tree) // ranks
        ids, positions = (to_device(row[rank * size : (rank + 1) * size], device) for row in (tree.ids, tree.positions))
        compiled = self.compiled and self.flex and not ulysses
        hidden = self.transformer.packed(ids, positions, layout, compiled, self.recomputed)
        nodes = np.concatenate([path[source] for path, source in zip(paths, sources, strict=True)])
        own = nodes // size == rank
        return F.embedding(to_device(nodes[own] % size, device), hidden), own  # indexing adds in no fixed order

    def _alone(self, inputs: list[np.ndarray], sources: list[np.ndarray]) -> tuple[Tensor, np.ndarray]:
        device = self.transformer.device
        states = [self.transformer.alone(to_device(ids, device).long(), self.recomputed) for ids in inputs]
        joined = torch.cat([each[to_device(source, device)] for each, source in zip(states, sources, strict=True)])
        return joined, np.ones(len(joined), bool)

    def _targets(self, batch: TensorDict, ids: np.ndarray, own: np.ndarray) -> Targets:
        device = self.transformer.device
        temperature = per_token(batch, batch["sequences", "temperature"]).numpy()
        plain = to_device(ids[own], device).long(), to_device(temperature[own], device)
        if "kept" not in batch:
            return Targets(*plain)
        counts, kept = batch["trained", "kept"].numpy(), batch["kept", "ids"].numpy()
        return Targets(*plain, torch.from_numpy(counts[own]), to_device(kept[np.repeat(own, counts)], device).long())
