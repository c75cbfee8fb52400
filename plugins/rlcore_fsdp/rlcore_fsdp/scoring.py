"""From a micro-batch to the log-probabilities and entropy of its trained tokens."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import per_token, to_device
from rlcore.logprobs import Targets, from_logits, logprobs_and_entropy
from rlcore_fsdp.packing import pack
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.tree_attention import BlockedAttention, FlexAttention


@dataclass
class Scorer:
    transformer: Transformer
    flex: bool
    compiled: bool
    recomputed: bool

    def __call__(self, batch: TensorDict) -> TensorDict:
        transformer, device = self.transformer, self.transformer.device
        bounds = batch["sequences", "length"].numpy().cumsum()[:-1]
        ids, trained = batch["tokens", "ids"].numpy(), batch["tokens", "trained"].numpy()
        # A token is predicted from the one before it, so nothing after a sequence's last such token is needed.
        inputs, sources = [], []
        for sequence, mask in zip(np.split(ids, bounds), np.split(trained, bounds), strict=True):
            if mask.any():
                sources.append(np.flatnonzero(mask) - 1)
                inputs.append(sequence[: sources[-1][-1] + 1])
        if not inputs:  # the model runs all the same, since other ranks may wait for this one
            inputs, sources = [np.zeros(2, np.int32)], [np.zeros(0, np.int64)]
        states = self._packed(inputs, sources) if transformer.packs else self._alone(inputs, sources)

        truncated = "kept" in batch
        targets = Targets(
            to_device(ids[trained], device).long(),
            to_device(per_token(batch, batch["sequences", "temperature"]), device),
            batch["trained", "kept"] if truncated else None,
            to_device(batch["kept", "ids"], device).long() if truncated else None,
        )
        logprobs, entropy = (
            logprobs_and_entropy(states, transformer.head, targets, self.compiled)
            if transformer.has_plain_head
            else from_logits(states, targets)
        )
        return TensorDict({"logprobs": logprobs, "entropy": entropy}, [len(logprobs)])

    def _packed(self, inputs: list[np.ndarray], sources: list[np.ndarray]) -> Tensor:
        device = self.transformer.device
        tree, paths = pack(inputs)
        tree = FlexAttention.padded(tree) if self.flex else tree
        layout = functools.partial(FlexAttention if self.flex else BlockedAttention, tree, device)
        ids, positions = to_device(tree.ids, device), to_device(tree.positions, device)
        hidden = self.transformer.packed(ids, positions, layout, self.compiled and self.flex, self.recomputed)
        nodes = np.concatenate([path[source] for path, source in zip(paths, sources, strict=True)])
        return F.embedding(to_device(nodes, device), hidden)  # indexing would add gradients in no fixed order

    def _alone(self, inputs: list[np.ndarray], sources: list[np.ndarray]) -> Tensor:
        device = self.transformer.device
        states = [self.transformer.alone(to_device(ids, device).long(), self.recomputed) for ids in inputs]
        return torch.cat([each[to_device(source, device)] for each, source in zip(states, sources, strict=True)])
