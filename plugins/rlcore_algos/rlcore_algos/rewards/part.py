"""One entry of reward.parts."""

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
    label: str
    manager: Any
    weight: float
    data_sources: list[str]  # of the rows that it scores; all if empty

    @classmethod
    def of(cls, label: str, settings: dict[str, Any]) -> "Part":
        """The manager is the one under `name`, or `function` where that option is set, or else the label."""
        options, section = dict(settings), f"reward.parts.{label}"
        name = options.pop("name", "function" if "function" in options else label)
        weight, sources = options.pop("weight", 1.0), options.pop("data_sources", [])
        if type(weight) not in (int, float) or not math.isfinite(weight):
            raise UsageError(f"{section}.weight must be a number, not {weight!r}.")
        sources = [str(source) for source in (sources if isinstance(sources, list | tuple) else [sources])]
        return cls(label, build_manager(str(name), options, section), weight, sources)

    @property
    def waits_for_batch(self) -> bool:
        return supports(self.manager, RewardCapability.BATCHES)

    def takes(self, prompt: Prompt) -> bool:
        return not self.data_sources or prompt.data_source in self.data_sources

    def added(self, totals: Sequence[Score], scores: Sequence[Score]) -> list[Score]:
        return [with_part(total, self.label, self.weight, score) for total, score in zip(totals, scores, strict=True)]

    async def score_batch(self, groups: Sequence[Group]) -> list[list[Score]]:
        """The manager sees copies, which hold its own scores and not the sum so far."""

        async def scored(group: Group) -> Group:
            pairs = zip(group.episodes, await self.manager.score(group), strict=True)
            return replace(group, episodes=[replace(episode, score=score) for episode, score in pairs])

        return await self.manager.score_batch(await gather(map(scored, groups)))
