"""A micro-batch as one row of tokens, and this rank's part of it.

Under context parallelism each sequence is cut into twice as many chunks as there are ranks. A rank takes one chunk
from each end, so that all have the same work in attention.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import to_device
from rlcore_megatron.blueprint import Blueprint

_ALIGNMENT = 16  # tokens of a rank, as FP8 needs
_FILLER = 64  # chunks in a sequence of padding, so that attention over it costs little


def needed_lengths(batch: TensorDict) -> np.ndarray:
    """A token is predicted from the one before it, so nothing from a sequence's last trained token on is needed."""
    lengths = batch["sequences", "length"].numpy()
    trained, needed = np.flatnonzero(batch["tokens", "trained"].numpy()), np.zeros(len(lengths), np.int64)
    owners = np.searchsorted(lengths.cumsum(), trained, "right")
    np.maximum.at(needed, owners, trained - (lengths.cumsum() - lengths)[owners])
    return needed


def packed_size(batch: TensorDict, blueprint: Blueprint) -> int:
    """With padding. Never 0, since other ranks wait for this one's part of their collectives."""
    chunks = _chunks(blueprint)
    unit = chunks * blueprint.groups.tp.size() * _ALIGNMENT
    return int(_round_up(_round_up(needed_lengths(batch), chunks).sum(), unit)) or unit


@dataclass
class Pack:
    """Its tokens are those of this context-parallel rank."""

    batch: TensorDict
    blueprint: Blueprint
    size: int  # of the whole row
    # What the layers note, by their number, so that a layer that is recomputed counts once.
    chosen: dict[int, Tensor] = field(default_factory=dict)  # [own tokens, top-k]
    loads: dict[int, Tensor] = field(default_factory=dict)  # [experts]
    balance_losses: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        groups, chunks, self.device = self.blueprint.groups, _chunks(self.blueprint), self.blueprint.device
        self.needed, lengths = needed_lengths(self.batch), self.batch["sequences", "length"].numpy()
        sizes = _round_up(self.needed, chunks)
        whole, rest = divmod(self.size - sizes.sum(), chunks * _FILLER)
        sizes = np.concatenate([sizes, np.full(whole, chunks * _FILLER), [rest]])
        sequence = np.repeat(np.arange(len(sizes)), sizes)
        position = np.arange(self.size) - (sizes.cumsum() - sizes)[sequence]
        chunk = position * chunks // sizes[sequence]
        self.sizes = sizes[sizes > 0]  # of the row's sequences
        self.ranks = np.minimum(chunk, chunks - 1 - chunk)  # that hold the row's tokens
        mine = self.ranks == groups.cp.rank()
        self.positions, sequence = position[mine], np.minimum(sequence[mine], len(lengths))
        self.left = np.append(self.needed, 0)[sequence] - self.positions  # tokens to come; none after padding
        self.sequences = np.where(self.left > 0, sequence, len(lengths))  # padding is one more
        self.places = np.append(lengths.cumsum() - lengths, 0)[sequence] + self.positions  # in the batch's tokens
        share = len(self.positions) // groups.tp.size()
        self.own = slice(groups.tp.rank() * share, (groups.tp.rank() + 1) * share)  # between the linear layers

    def ids(self, ahead: int = 0) -> Tensor:
        # Padding has many ids, or it would all go to the same experts.
        ids, known = self.positions % self.blueprint.files.config.vocab_size, (self.left > 0) & (self.left >= ahead)
        ids[known] = self.batch["tokens", "ids"].numpy()[self.places[known] + ahead]
        return to_device(ids, self.device)

    def predicting(self, ahead: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that are so far before a trained one, and which of the batch's trained tokens that is."""
        trained, rows = self.batch["tokens", "trained"].numpy(), np.flatnonzero(self.left >= ahead)
        rows = rows[trained[self.places[rows] + ahead]]
        return rows, trained.cumsum()[self.places[rows] + ahead] - 1

    @cached_property
    def own_sequences(self) -> Tensor:
        return to_device(self.sequences[self.own], self.device)

    @cached_property
    def given_experts(self) -> Tensor | None:
        """[own tokens, layers, top-k], with -1 where the router is free."""
        if "experts" not in self.batch["tokens"]:
            return None
        experts, real = self.batch["tokens", "experts"].numpy(), self.left[self.own] > 0
        given = np.full((len(real), *experts.shape[1:]), -1, np.int16)
        given[real] = experts[self.places[self.own][real]]
        return to_device(given, self.device)


def _chunks(blueprint: Blueprint) -> int:
    ranks = blueprint.groups.cp.size()
    return 2 * ranks if ranks > 1 else 1


def _round_up(values: np.ndarray, unit: int) -> np.ndarray:
    return -(-values // unit) * unit
