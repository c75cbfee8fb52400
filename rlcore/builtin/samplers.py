"""Samplers: every row once an epoch, or the rows that there is most to learn from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlcore.config import Positive
from rlcore.episodes import Group, Prompt
from rlcore.runtime.seeds import derive_seed


@dataclass
class Sequential:
    """Weighted data sets take turns in proportion to their weights, and each has epochs of its own."""

    def start(self, prompts: Sequence[Prompt], seed: int) -> None:
        self._seed = seed
        self._parts, self._weights = _mixture(prompts)
        self._drawn = np.zeros(len(self._parts), np.int64)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # each part's epoch, and its order

    def draw(self, count: int) -> list[int]:
        return [self._next(int(((self._drawn + 0.5) / self._weights).argmin())) for _ in range(count)]

    def observe(self, groups: Sequence[Group]) -> None:
        pass

    def state(self) -> Any:
        return self._drawn.tolist()

    def restore(self, state: Any) -> None:
        self._drawn = np.array(state)

    def _next(self, part: int) -> int:
        rows = self._parts[part]
        epoch, place = divmod(int(self._drawn[part]), len(rows))
        if self._orders.get(part, (None,))[0] != epoch:
            self._orders[part] = epoch, self._order(rows, derive_seed(self._seed, "epoch", part, epoch))
        self._drawn[part] += 1
        return int(self._orders[part][1][place])

    def _order(self, rows: np.ndarray, seed: int) -> np.ndarray:
        return rows


@dataclass
class Shuffled(Sequential):
    def _order(self, rows: np.ndarray, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(rows)


@dataclass
class Curriculum:
    """Prefers rows whose rewards differed when they were last drawn, since equal rewards teach nothing."""

    floor: Positive = 0.1  # the chance of a row with equal rewards, relative to the others'

    def start(self, prompts: Sequence[Prompt], seed: int) -> None:
        self._seed, self._draws, self._last = seed, 0, list[int]()
        self._rows = {id(prompt): row for row, prompt in enumerate(prompts)}
        self._base, self._settled = np.zeros(len(prompts)), np.zeros(len(prompts), bool)
        for rows, weight in zip(*_mixture(prompts), strict=True):
            self._base[rows] = weight / len(rows)

    def draw(self, count: int) -> list[int]:
        chances = self._base * np.where(self._settled, self.floor, 1)
        draw = np.random.default_rng(derive_seed(self._seed, "curriculum", self._draws))
        self._draws += 1
        self._last = draw.choice(len(chances), count, replace=count > len(chances), p=chances / chances.sum()).tolist()
        return self._last

    def observe(self, groups: Sequence[Group]) -> None:
        for place, group in enumerate(groups):  # under staleness, they need not be those of the last draw
            row = self._rows[id(group.prompt)] if id(group.prompt) in self._rows else self._last[place]
            self._settled[row] = len({episode.score.reward for episode in group.episodes} - {None}) < 2

    def state(self) -> Any:
        return {"draws": self._draws, "settled": np.flatnonzero(self._settled).tolist()}

    def restore(self, state: Any) -> None:
        self._draws = state["draws"]
        self._settled = np.isin(np.arange(len(self._base)), state["settled"])


def _mixture(prompts: Sequence[Prompt]) -> tuple[list[np.ndarray], np.ndarray]:
    """The rows and the weight of each data set. Without weights, all rows are one."""
    if prompts[0].weight is None:
        return [np.arange(len(prompts))], np.ones(1)
    parts = [np.array(list(rows)) for _, rows in itertools.groupby(range(len(prompts)), lambda i: prompts[i].dataset)]
    return parts, np.array([prompts[rows[0]].weight for rows in parts])
