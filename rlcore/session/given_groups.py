"""Checks the groups that a user's loop hands to a session, which could hold anything."""

import copy
import math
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
    """Return a list of groups whose tokens are the model's, each with the temperature of its episodes."""
    groups = list(given) if isinstance(given, Iterable) else [given]
    for group in groups:
        if not isinstance(group, Group):
            raise UsageError(f"A session takes groups from sample or demonstrations, and not {group!r:.80}.")
        _check_tokens(group, model)
    return [replace(group, temperature=_temperature_of(group)) for group in groups]


def for_method(groups: list[Group], method: Method, has_reward: bool) -> list[Group]:
    """Return copies that the method can train on, in which every episode that is meant to be trained has a reward."""
    if method.imitates:
        groups = [replace(g, episodes=list(map(_as_demonstration, g.episodes)), temperature=1.0) for g in groups]
    require_probabilities(groups)
    trajectories = [each for group in groups for episode in group.episodes for each in episode.trajectories]
    if len({len(each.logprobs) > 0 for each in trajectories if each.trained.any()}) > 1:
        raise UsageError("The groups mix sampled episodes and demonstrations. Give each kind a call of its own.")
    is_given = isinstance(method.advantage, GivenAdvantages)
    ignores_rewards = is_given or supports(method.advantage, AdvantageCapability.NO_REWARDS)
    groups = [replace(g, episodes=[_with_reward(each, ignores_rewards) for each in g.episodes]) for g in groups]
    episodes = [episode for group in groups for episode in group.episodes]
    if not has_reward and any(episode.reward is None and not episode.score.error for episode in episodes):
        raise UsageError(
            "An episode has no reward. Set reward.function, or the `reward` or `advantage` of every episode, or "
            "remove those that are not to be trained on."
        )
    if episodes and Need.GROUPS in needs(method.advantage) and all(len(group.episodes) < 2 for group in groups):
        raise UsageError(
            "This advantage compares the episodes of a prompt, and each of these groups has one. For demonstrations, "
            "pass loss='cross_entropy' and advantage='constant'."
        )
    if Need.GREEDY in needs(method.advantage) and any(group.greedy is None for group in groups):
        raise UsageError("This advantage needs a greedy episode in each group. Choose it in the session's settings.")
    return groups


def require_probabilities(groups: list[Group]) -> None:
    """Raise UsageError for a group that was decoded greedily."""
    if not all(group.temperature > 0 for group in groups):
        raise UsageError("Greedy episodes have no probabilities. Sample at a temperature above 0.")


def is_on_policy(groups: list[Group], weights: str, version: int) -> bool:
    """Return whether these very weights have sampled every sampled token."""
    for episode in (episode for group in groups for episode in group.episodes):
        versions = [each.versions for each in episode.trajectories if len(each.versions)]
        is_foreign = episode.stamp is not None and episode.stamp.weights != weights
        if versions and (is_foreign or any((each != version).any() for each in versions)):
            return False
    return True


def _check_tokens(group: Group, model: Model) -> None:
    if any(each.stamp and each.stamp.vocabulary != model.vocabulary_digest for each in group.episodes):
        raise UsageError(
            f"The group of {group.prompt.origin or 'a prompt'} has the tokens of another tokenizer. Give its text "
            "to this session's `demonstrations`, or use models that share a tokenizer."
        )
    size = model.config.get_text_config().vocab_size
    for ids in (each.token_ids for episode in group.episodes for each in episode.trajectories):
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise UsageError(f"The token id {outside[0]} is not among the model's {size}. Use session.tokenizer.")


def _temperature_of(group: Group) -> float:
    """The episodes know it too, since a loop may have put them into a new group."""
    temperatures = {each.stamp.temperature for each in group.episodes if each.stamp} or {group.temperature}
    if len(temperatures) > 1:
        raise UsageError("A group holds episodes of different temperatures. Sample all of them at the same one.")
    return temperatures.pop()


def _as_demonstration(episode: Episode) -> Episode:
    """How an episode was sampled has no bearing on imitating it."""
    trajectories = list(map(copy.copy, episode.trajectories))
    for each in trajectories:
        each.logprobs = each.logprobs[:0]
        each.versions = each.versions[:0]
        each.kept_ids = []
    return replace(episode, trajectories=trajectories)


def _with_reward(episode: Episode, ignores_rewards: bool) -> Episode:
    if episode.reward is not None and math.isnan(episode.reward):
        raise UsageError("An episode's reward is NaN. Give it a number, or remove the episode.")
    score = checked(episode.score, "An episode")
    if score.error != episode.score.error:
        raise UsageError(str(score.error))
    is_meant = ignores_rewards and episode.trajectories and (episode.advantage is not None or not score.error)
    return replace(episode, score=replace(score, reward=0.0) if score.reward is None and is_meant else score)
