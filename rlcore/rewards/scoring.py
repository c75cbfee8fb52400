"""Gives episodes their rewards."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlcore.contracts import Extent, RewardCapability, RewardManager, supports
from rlcore.episodes import Group, Prompt, Score
from rlcore.rewards.on_error import is_lost
from rlcore.rewards.parts import checked, with_part
from rlcore.runtime.watchdog import note_progress

log = logging.getLogger("rlcore")


class TurnRewardsAlone:
    """Stands in for the reward manager in a run whose agents give all the reward."""

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        """Accept any prompts, since nothing is read from them."""

    async def score(self, group: Group) -> list[Score]:
        """Give every episode 0, to which its turn rewards are added later."""
        return [Score(0.0) for _ in group.episodes]

    async def close(self) -> None:
        """Do nothing, since this manager holds no resources."""

    def check(self, groups: list[Group]) -> None:
        """Warn if no turn of the batch got a reward, which suggests that reward.function was forgotten."""
        if not any(t.turn_rewards for group in groups for episode in group.episodes for t in episode.trajectories):
            log.warning("No reward.function is set, and no turn of this batch got a reward. Did you forget that key?")


class NoReward(TurnRewardsAlone):
    """Stands in for the reward manager in a Session whose user sets the rewards."""

    async def score(self, group: Group) -> list[Score]:
        """Leave every episode without a reward."""
        return [Score(None) for _ in group.episodes]


async def scored(group: Group, manager: RewardManager) -> Group:
    """Score the group's episodes in place, apart from those whose agent raised, and return the group."""
    if (played := _played(group)).episodes:
        _assign(played, await manager.score(played))
    note_progress()
    return group


async def finish_scoring(groups: list[Group], manager: Any) -> None:
    """Run the rewards that need the whole batch, and add the turn rewards. Call `scored` on each group first."""
    groups = [group for group in map(_played, groups) if group.episodes]
    if groups and supports(manager, RewardCapability.BATCHES):
        for group, scores in zip(groups, await manager.score_batch(groups), strict=True):
            _assign(group, scores)
    for episode in (episode for group in groups for episode in group.episodes):
        rewards = [reward for t in episode.trajectories for _, reward in t.turn_rewards]
        # An episode without a reward must stay so, or it would be trained on as a wrong answer.
        if rewards and episode.score.reward is not None:
            error = None if math.isfinite(sum(rewards)) else "A turn's reward is not finite."
            episode.score = with_part(episode.score, "turns", 1, Score(sum(rewards), error=error))


def _played(group: Group) -> Group:
    """Return the group without the episodes whose agent raised, so that no reward can bring them back."""
    episodes = [episode for episode in group.episodes if not is_lost(episode)]
    return group if len(episodes) == len(group.episodes) else replace(group, episodes=episodes)


def _assign(group: Group, scores: Sequence[Score]) -> None:
    for episode, score in zip(group.episodes, scores, strict=True):
        episode.score = checked(score, "The reward")
