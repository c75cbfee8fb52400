"""Builds padded batches for a model that cannot be packed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlcore.batches import to_device

_MAX_PADDING = 0.25  # Padding may add this fraction to a batch's real tokens.


def similar_lengths(lengths: Sequence[int], batchable_length: float) -> list[list[int]]:
    """Group indices into batches that need little padding. A sequence above `batchable_length` runs alone."""
    batches: list[list[int]] = []
    longest = tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tokens += lengths[index]
        if batches and longest <= batchable_length and longest * (len(batches[-1]) + 1) <= tokens * (1 + _MAX_PADDING):
            batches[-1].append(index)
        else:
            batches.append([index])
            longest = tokens = lengths[index]
    return batches


def pad(sequences: Sequence[np.ndarray], device: torch.device, on_left: bool = False) -> tuple[Tensor, Tensor]:
    """Return the ids and the attention mask. Padding repeats the nearest token, since a fixed id could be special."""
    longest = max(map(len, sequences))
    widths = [(longest - len(ids), 0) if on_left else (0, longest - len(ids)) for ids in sequences]
    ids = [np.pad(own, width, "edge") for own, width in zip(sequences, widths, strict=True)]
    mask = [np.pad(np.ones_like(own), width) for own, width in zip(sequences, widths, strict=True)]
    return to_device(np.array(ids, np.int64), device), to_device(np.array(mask, np.int64), device)
