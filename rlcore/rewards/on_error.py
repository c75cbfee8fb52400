"""Decides what becomes of episodes whose reward or agent failed, and lets no failure pass silently."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlcore.episodes import Episode, Group, Score
from rlcore.errors import RunError

log = logging.getLogger("rlcore")


class RewardsFailed(RunError):
    """The reward has failed on a whole batch, or on one episode under reward.on_error=stop."""


class AgentFailed(RunError):
    """An agent has failed. The run saves, and then raises this exception's cause."""


def is_lost(episode: Episode) -> bool:
    """Tell whether the episode's agent raised, so that it has no tokens."""
    return not episode.trajectories and episode.score.error is not None


def settle_failures(groups: Sequence[Group], on_error: str, is_batch: bool = True) -> None:
    """Give failed episodes the reward that `on_error` asks for, and report them.

    Leaving them out would not penalise replies that break the reward, and would inflate validation scores.
    `is_batch` is False for a few extra groups, which may all fail by chance without stopping the run.
    """
    played = [(group, episode) for group in groups for episode in group.episodes if not is_lost(episode)]
    failed = [(group, episode) for group, episode in played if episode.score.error and episode.score.reward is None]
    if failed:
        first = f"First on {failed[0][0].prompt.origin}:\n{failed[0][1].score.error}"
        if on_error == "stop":
            raise RewardsFailed(f"The reward failed on {len(failed)} episodes, and reward.on_error=stop. {first}")
        if is_batch and all(episode.score.reward is None for _, episode in played):
            raise RewardsFailed(f"The reward failed on all {len(played)} episodes of a batch. {first}")

    lowest = _lowest([episode.score for _, episode in played if not episode.score.error])
    for group in groups:
        for episode in group.episodes:
            if _counts_against_model(episode, group, on_error):
                episode.score = replace(episode.score, reward=lowest.reward, parts=episode.score.parts | lowest.parts)
    if failed:
        fate = _describe_fates([episode for _, episode in failed], lowest)
        log.warning("The reward failed on %d of %d episodes: %s. %s", len(failed), len(played), fate, first)


def _describe_fates(failed: list[Episode], lowest: Score) -> str:
    penalised = sum(episode.score.reward is not None for episode in failed)
    fates = []
    if penalised:
        fates.append(f"{penalised} get the reward {lowest.reward:g}")
    if penalised < len(failed):
        fates.append(f"{len(failed) - penalised} are left out")
    return " and ".join(fates)


def _counts_against_model(episode: Episode, group: Group, on_error: str) -> bool:
    score = episode.score
    if score.reward is not None or not score.error or score.is_outage:
        return False
    return group.is_validation or (on_error == "lowest" and not is_lost(episode))


def _lowest(scores: list[Score]) -> Score:
    """Return the lower of 0 and the lowest reward, and the same for each part, since an advantage may compare parts."""
    parts: dict[str, float] = defaultdict(float)
    for score in scores:
        for name, value in score.parts.items():
            parts[name] = min(parts[name], value)
    return Score(min([0.0, *(score.reward for score in scores if score.reward is not None)]), dict(parts))
