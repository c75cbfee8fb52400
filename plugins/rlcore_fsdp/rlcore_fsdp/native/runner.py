"""Runs the model on what the scheduler has chosen."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device
from rlcore_fsdp.encoder import MediaInputs
from rlcore_fsdp.native.cache import Cache
from rlcore_fsdp.native.paged_attention import Block, TorchAttention, forward
from rlcore_fsdp.native.sampling import Samples
from rlcore_fsdp.transformer import Transformer


class Decoder(Protocol):
    rows_per_block: int

    def __call__(self, ids: Tensor, blocks: list[Block]) -> Tensor: ...


class TorchRunner:
    """Prefills on every device, and decodes where there is no kernel for that."""

    rows_per_block = 16

    def __init__(self, transformer: Transformer, cache: Cache, compiled: bool, tree_attention: Any = None) -> None:
        self._transformer, self._cache, self._compiled = transformer, cache, compiled
        self._tree_attention = tree_attention  # a kind that takes many prompts in one call

    def __call__(self, ids: Tensor, blocks: list[Block], media: MediaInputs | None = None) -> Tensor:
        attend = TorchAttention(self._cache, blocks, self._tree_attention)
        return forward(self._transformer, ids, attend.positions, attend, self._compiled, media)


class Flight:
    """A step's samples on their way to the host. The next step can start from them before they arrive."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._host = [tensor.to("cpu", non_blocking=True) for tensor in (samples.ids, samples.logprobs)]
        self._arrived = None if samples.ids.is_cpu else torch.Event(samples.ids.device)
        if self._arrived:
            self._arrived.record()

    def continued(self, ids: list[int]) -> Tensor:
        """`ids` on the device, where ~row stands for that row's sample."""
        if ids == list(range(~0, ~len(self._samples.ids), -1)):  # as in most steps
            return self._samples.ids
        given = to_device(np.array(ids), self._samples.ids.device)
        return torch.where(given < 0, self._samples.ids[(~given).clamp(min=0)], given)

    def land(self) -> tuple[list[int], list[float], dict[int, np.ndarray]]:
        if self._arrived:
            self._arrived.synchronize()
        return self._host[0].tolist(), self._host[1].tolist(), self._samples.kept
