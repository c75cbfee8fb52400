"""These samplers draw every row once an epoch, or prefer the rows that there is most to learn from."""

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
    """Draws rows in order. Weighted data sets take turns in proportion to their weights, each with its own epochs."""

    def start(self, prompts: Sequence[Prompt], seed: int) -> None:
        """Split the prompts into their data sets, and begin at the first row of each."""
        self._seed = seed
        self._parts, self._weights = _mixture(prompts)
        self._drawn = np.zeros(len(self._parts), np.int64)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # each part's epoch, and its order

    def draw(self, count: int) -> list[int]:
        """Return the next rows, each from the data set that is furthest behind its share."""
        return [self._next(int(((self._drawn + 0.5) / self._weights).argmin())) for _ in range(count)]

    def observe(self, groups: Sequence[Group]) -> None:
        """Do nothing, since the order does not depend on rewards."""

    def state(self) -> Any:
        """Return the number of rows drawn from each data set."""
        return self._drawn.tolist()

    def restore(self, state: Any) -> None:
        """Set the number of rows drawn from each data set, which decides the rest of the order."""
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
    """Draws every row once an epoch, in a new random order for each epoch."""

    def _order(self, rows: np.ndarray, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(rows)


@dataclass
class Curriculum:
    """Prefers rows whose rewards differed when they were last drawn, since equal rewards teach nothing."""

    floor: Positive = 0.1  # This is the chance of drawing a row whose rewards were all equal, relative to other rows.

    def start(self, prompts: Sequence[Prompt], seed: int) -> None:
        """Give each row its data set's share of the probability, with no row marked as settled."""
        self._seed = seed
        self._draws = 0
        self._last: list[int] = []
        self._rows = {id(prompt): row for row, prompt in enumerate(prompts)}
        self._base = np.zeros(len(prompts))
        self._settled = np.zeros(len(prompts), bool)  # the rows whose rewards were all equal
        for rows, weight in zip(*_mixture(prompts), strict=True):
            self._base[rows] = weight / len(rows)

    def draw(self, count: int) -> list[int]:
        """Return random rows, with no repeats unless `count` exceeds the number of rows."""
        chances = self._base * np.where(self._settled, self.floor, 1)
        draw = np.random.default_rng(derive_seed(self._seed, "curriculum", self._draws))
        self._draws += 1
        self._last = draw.choice(len(chances), count, replace=count > len(chances), p=chances / chances.sum()).tolist()
        return self._last

    def observe(self, groups: Sequence[Group]) -> None:
        """Mark each row whose episodes all got the same reward, and unmark the others."""
        for place, group in enumerate(groups):  # under staleness, these may come from an earlier draw
            row = self._rows[id(group.prompt)] if id(group.prompt) in self._rows else self._last[place]
            self._settled[row] = len({episode.score.reward for episode in group.episodes} - {None}) < 2

    def state(self) -> Any:
        """Return the number of draws so far and the rows whose rewards were equal."""
        return {"draws": self._draws, "settled": np.flatnonzero(self._settled).tolist()}

    def restore(self, state: Any) -> None:
        """Go back to a saved count of draws and set of marked rows."""
        self._draws = state["draws"]
        self._settled = np.isin(np.arange(len(self._base)), state["settled"])


def _mixture(prompts: Sequence[Prompt]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the rows and the weight of each data set. Without weights, all rows form one data set."""
    if prompts[0].weight is None:
        return [np.arange(len(prompts))], np.ones(1)
    parts = [np.array(list(rows)) for _, rows in itertools.groupby(range(len(prompts)), lambda i: prompts[i].dataset)]
    return parts, np.array([prompts[rows[0]].weight for rows in parts])
