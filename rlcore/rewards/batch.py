"""Defines the reward manager whose functions see a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from rlcore.contracts import RewardCapability
from rlcore.episodes import Group, Score
from rlcore.rewards.manager import FunctionRewards
from rlcore.runtime.concurrency import gather


@dataclass
class BatchRewards(FunctionRewards):
    """Calls each function that takes lists once per batch, after generation, with every episode."""

    supports = FunctionRewards.supports | {RewardCapability.BATCHES}

    async def score(self, group: Group) -> list[Score]:
        """Leave the episodes without a reward until `score_batch`."""
        return [Score(None) for _ in group.episodes]

    async def score_batch(self, groups: Sequence[Group]) -> list[list[Score]]:
        """Return each group's scores, from one call of each function that takes lists."""
        by_function = await gather(self._scores(index, groups) for index in range(len(self._functions)))
        scores = map(self._sum, zip(*by_function, strict=True))
        return [list(islice(scores, len(group.episodes))) for group in groups]
