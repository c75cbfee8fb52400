"""Builds and runs one entry of reward.parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlcore import Group, Prompt, Score, UsageError
from rlcore.contracts import RewardCapability, supports
from rlcore.rewards import build_manager, with_part
from rlcore.runtime import gather


@dataclass
class Part:
    """Holds a reward manager with its label, its weight and the rows that it scores."""

    label: str
    manager: Any
    weight: float
    data_sources: list[str]  # It scores the rows of these sources, or all rows if the list is empty.

    @classmethod
    def of(cls, label: str, settings: dict[str, Any]) -> "Part":
        """Build a part. Its manager is the one under `name`, or `function` if that option is set, or else the label."""
        options = dict(settings)
        section = f"reward.parts.{label}"
        name = options.pop("name", "function" if "function" in options else label)
        weight = options.pop("weight", 1.0)
        sources = options.pop("data_sources", [])
        if type(weight) not in (int, float) or not math.isfinite(weight):
            raise UsageError(f"{section}.weight must be a number, not {weight!r}.")
        sources = [str(source) for source in (sources if isinstance(sources, list | tuple) else [sources])]
        return cls(label, build_manager(str(name), options, section), weight, sources)

    @property
    def waits_for_batch(self) -> bool:
        """This is true if the manager scores only once the whole batch is sampled."""
        return supports(self.manager, RewardCapability.BATCHES)

    def takes(self, prompt: Prompt) -> bool:
        """Tell whether this part scores the prompt's data source."""
        return not self.data_sources or prompt.data_source in self.data_sources

    def added(self, totals: Sequence[Score], scores: Sequence[Score]) -> list[Score]:
        """Return each episode's total with this part's weighted score added."""
        return [with_part(total, self.label, self.weight, score) for total, score in zip(totals, scores, strict=True)]

    async def score_batch(self, groups: Sequence[Group]) -> list[list[Score]]:
        """Score copies of the groups, so that the manager sees its own scores and not the sum so far."""

        async def scored(group: Group) -> Group:
            pairs = zip(group.episodes, await self.manager.score(group), strict=True)
            return replace(group, episodes=[replace(episode, score=score) for episode, score in pairs])

        return await self.manager.score_batch(await gather(map(scored, groups)))
