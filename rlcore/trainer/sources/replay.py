"""This source trains on stored episodes, with no rollout."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rlcore.config import Config
from rlcore.contracts import Extent, SourceCapability, Workers
from rlcore.data.episode_files import find_episodes, read_episodes, read_prompts
from rlcore.episodes import Group
from rlcore.errors import UsageError
from rlcore.model import Model
from rlcore.rewards.on_error import settle_failures
from rlcore.rewards.scoring import finish_scoring, scored
from rlcore.roles import EngineRole
from rlcore.runtime.concurrency import gather


@dataclass
class ReplaySource:
    """Trains on the steps that another run has stored, in the same order."""

    path: Path  # This is a run that had trainer.save_episodes, its episodes folder, or one file in that.
    rescore: bool = False  # Score the episodes again with reward.function, in place of their stored rewards.

    supports = frozenset({SourceCapability.OFF_POLICY})

    def prepare(self, config: Config, model: Model, training: bool) -> Extent:
        """Find the stored steps, and have the reward check their prompts if they are to be scored again."""
        if not training:
            raise UsageError("source=replay has nothing to validate with. Set source=rollout.")
        self._reward = config.components.reward
        self._files = find_episodes(self.path.expanduser(), model.tokenizer)
        self._on_error = config.reward.on_error
        steps = config.trainer.total_steps or config.trainer.total_epochs * len(self._files)
        extent = Extent(steps, len(self._files), 1, f"{len(self._files)} stored steps")
        if self.rescore:
            self._reward.prepare([prompt for file in self._files for prompt in read_prompts(file)], extent)
        return extent

    async def start(self, policy: EngineRole | None, workers: Mapping[str, Workers]) -> None:
        """Do nothing, since replay needs no workers."""

    async def next_batch(self, step: int) -> list[Group]:
        """Read one stored step. After the last one, it starts again from the first."""
        groups = read_episodes(self._files[(step - 1) % len(self._files)], step)
        if self.rescore:
            await finish_scoring(await gather(scored(group, self._reward) for group in groups), self._reward)
            settle_failures(groups, self._on_error)
        return groups

    async def publish(self, version: int) -> None:
        """Do nothing, since no rollout needs the new weights."""

    async def validate(self, step: int) -> list[Group]:
        """Return no groups, since stored episodes include no validation data."""
        return []

    async def close(self) -> None:
        """Close the reward manager, if it was used."""
        if self.rescore:
            await self._reward.close()
