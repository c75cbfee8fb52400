"""This module checks the groups that a user's loop hands to a session, which could hold anything."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rlcore.contracts import AdvantageCapability, Need, needs, supports
from rlcore.episodes import Episode, Group
from rlcore.errors import UsageError
from rlcore.model import Model
from rlcore.rewards.parts import checked
from rlcore.session.method import GivenAdvantages, Method


def as_groups(given: Any, model: Model) -> list[Group]:
    """Return a list of groups whose tokens are the model's."""
    groups = list(given) if isinstance(given, Iterable) else [given]
    size = model.config.get_text_config().vocab_size
    for group in groups:
        if not isinstance(group, Group):
            raise UsageError(f"A session takes groups from sample or demonstrations, and not {group!r:.80}.")
        ids = [each.token_ids for episode in group.episodes for each in episode.trajectories if len(each)]
        if group.vocabulary not in ("", model.vocabulary_digest) or any(e.min() < 0 or e.max() >= size for e in ids):
            raise UsageError(
                f"The group of {group.prompt.origin or 'a prompt'} has the tokens of another tokenizer. Give its text "
                "to this session's `demonstrations`, or use models that share a tokenizer."
            )
        if not group.temperature > 0:
            raise UsageError("Greedy episodes have no probabilities. Sample at a temperature above 0.")
    return groups


def with_usable_rewards(groups: list[Group], method: Method, has_reward: bool) -> list[Group]:
    """Return copies in which every episode that is meant to be trained on has a reward."""
    is_given = isinstance(method.advantage, GivenAdvantages)
    ignores_rewards = is_given or supports(method.advantage, AdvantageCapability.NO_REWARDS)
    groups = [replace(g, episodes=[_with_reward(each, ignores_rewards) for each in g.episodes]) for g in groups]
    episodes = [episode for group in groups for episode in group.episodes]
    if episodes and not has_reward and all(episode.reward is None for episode in episodes):
        raise UsageError("No episode has a reward. Set reward.function, or each episode's `reward` or `advantage`.")
    if episodes and Need.GROUPS in needs(method.advantage) and all(len(group.episodes) < 2 for group in groups):
        raise UsageError(
            "This advantage compares the episodes of a prompt, and each of these groups has one. For demonstrations, "
            "pass loss='cross_entropy' and advantage='constant'."
        )
    if Need.GREEDY in needs(method.advantage) and any(group.greedy is None for group in groups):
        raise UsageError("This advantage needs a greedy episode in each group. Choose it in the session's settings.")
    return groups


def is_on_policy(groups: list[Group], sampler: str, version: int) -> bool:
    """Return whether these very weights have sampled every sampled token."""
    for group in groups:
        versions = [each.versions for episode in group.episodes for each in episode.trajectories if len(each.versions)]
        if versions and (group.sampler not in ("", sampler) or any((each != version).any() for each in versions)):
            return False
    return True


def _with_reward(episode: Episode, ignores_rewards: bool) -> Episode:
    score = checked(episode.score, "An episode")
    if score.error != episode.score.error:
        raise UsageError(str(score.error))
    is_meant = ignores_rewards and episode.trajectories and (episode.advantage is not None or not score.error)
    return replace(episode, score=replace(score, reward=0.0) if score.reward is None and is_meant else score)
