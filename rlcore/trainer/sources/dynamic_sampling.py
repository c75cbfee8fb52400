"""Dynamic sampling: a group whose episodes all score alike teaches nothing, so another takes its place.

Yu et al., 2025, "DAPO: An Open-Source LLM Reinforcement Learning System at Scale".
"""

import logging
import math
from collections.abc import Awaitable, Callable

from rlcore.config.schema import AlgorithmConfig
from rlcore.episodes import Group
from rlcore.errors import UsageError, suggest

log = logging.getLogger("rlcore")


async def refilled(
    groups: list[Group], draw: Callable[[int], Awaitable[list[Group]]], algorithm: AlgorithmConfig
) -> list[Group]:
    """Draw more groups until a batch's worth vary in reward. Return all, with the unused ones marked as dropped."""
    size = len(groups)
    by = algorithm.filter_groups
    if by and groups[0].step <= 1:  # a later batch may lack the reward's part by chance
        require_part(by, groups)
    for refills in range(algorithm.max_refills + 1):
        useful = [group for group in groups if _varies(group, str(by))]
        if len(useful) >= size or refills == algorithm.max_refills:
            break
        expected = (size - len(useful)) * len(groups) / max(len(useful), 1)
        count = math.ceil(1.25 * expected)  # with a margin, since another round is slow
        groups = groups + await draw(min(count, size))
    if len(useful) < size:
        counts = f"{len(useful)} of {len(groups)} groups vary in {by}"
        log.warning("Only %s, so this batch is short. Raise algorithm.max_refills, or change the data.", counts)
    kept = {id(group) for group in useful[:size]}
    for group in groups:
        group.dropped = id(group) not in kept
    return groups


def require_part(by: str, groups: list[Group]) -> None:
    """Raise UsageError unless `by` is "reward" or a part of some episode's score."""
    known = {"reward", *(name for group in groups for episode in group.episodes for name in episode.score.parts)}
    if by not in known:
        raise UsageError(f"algorithm.filter_groups: the reward has no part {by}. {suggest(by, known)}")


def _varies(group: Group, by: str) -> bool:
    scores = [episode.score for episode in group.episodes if episode.score.reward is not None]
    return len({score.reward if by == "reward" else score.parts.get(by) for score in scores} - {None}) > 1
