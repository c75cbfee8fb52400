"""Samplers that pass over every row once an epoch."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rlcore.episodes import Group, Prompt
from rlcore.seeds import derive_seed


@dataclass
class Sequential:
    def start(self, prompts: Sequence[Prompt], seed: int) -> None:
        epochs = (self._order(len(prompts), derive_seed(seed, "epoch", epoch)) for epoch in itertools.count())
        self._indices = itertools.chain.from_iterable(epochs)

    def draw(self, count: int) -> list[int]:
        return list(itertools.islice(self._indices, count))

    def observe(self, groups: Sequence[Group]) -> None:
        pass

    def _order(self, rows: int, seed: int) -> Iterable[int]:
        return range(rows)


@dataclass
class Shuffled(Sequential):
    def _order(self, rows: int, seed: int) -> Iterable[int]:
        return np.random.default_rng(seed).permutation(rows).tolist()
