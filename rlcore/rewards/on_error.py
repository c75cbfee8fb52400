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
    """It stands for its cause, which the run then raises."""


def is_lost(episode: Episode) -> bool:
    """Whether its agent raised, so that it has no tokens."""
    return not episode.trajectories and episode.score.error is not None


def settle_failures(groups: Sequence[Group], on_error: str, is_batch: bool = True) -> None:
    """Gives failed episodes their reward, and reports them.

    Leaving them out would teach the model nothing against replies that break the reward, and would flatter validation.
    Groups that are only extra to a batch may all fail by chance, and so `is_batch` is False for them.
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
        penalised = sum(episode.score.reward is not None for _, episode in failed)
        fates = {f"{penalised} get the reward {lowest.reward:g}": penalised}
        fates[f"{len(failed) - penalised} are left out"] = len(failed) - penalised
        fate = " and ".join(text for text, count in fates.items() if count)
        log.warning("The reward failed on %d of %d episodes: %s. %s", len(failed), len(played), fate, first)


def _counts_against_model(episode: Episode, group: Group, on_error: str) -> bool:
    score = episode.score
    if score.reward is not None or not score.error or score.is_outage:
        return False
    return group.is_validation or (on_error == "lowest" and not is_lost(episode))


def _lowest(scores: list[Score]) -> Score:
    """The lower of 0 and the lowest reward, and the same for each part, since an advantage may compare those."""
    parts: dict[str, float] = defaultdict(float)
    for score in scores:
        for name, value in score.parts.items():
            parts[name] = min(parts[name], value)
    return Score(min([0.0, *(score.reward for score in scores if score.reward is not None)]), dict(parts))
