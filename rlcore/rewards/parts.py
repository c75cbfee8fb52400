"""Adds up a reward from parts, which may come from other managers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlcore.config import build_component
from rlcore.contracts import RewardManager
from rlcore.episodes import Score

_LARGEST = 1e15


def build_manager(name: str, options: Mapping[str, Any], section: str) -> RewardManager:
    """Build the manager that `reward=name` would choose. Errors name its options as keys of `section`."""
    return build_component("reward", name, options, section)


def with_part(total: Score, name: str, weight: float, part: Score) -> Score:
    """Return `total` with the weighted part added and logged under `name`.

    A part that is None or NaN is skipped. An error in any part fails the episode, since the sum would be wrong.
    """
    part = checked(part, name)
    reward = total.reward
    parts = total.parts | {f"{name}/{field}": value for field, value in part.parts.items()}
    if part.reward is not None:
        reward = (reward or 0.0) + weight * part.reward
        parts[name] = part.reward
    prediction = total.prediction or part.prediction
    # An error of the model's making counts against it, even if another part had an outage.
    if failed := sorted((each for each in (total, part) if each.error), key=lambda each: each.is_outage):
        return Score(None, parts, failed[0].error, prediction, failed[0].is_outage)
    return Score(reward, parts, None, prediction)


def checked(score: Score, name: str) -> Score:
    """Turn a NaN reward into None, and a reward whose square would overflow in an advantage into an error."""
    if score.reward is None or abs(score.reward) <= _LARGEST:
        return score
    if math.isnan(score.reward):
        return replace(score, reward=None)
    error = f"{name} gave {score.reward:g}. A reward must lie within ±{_LARGEST:g}: clip it."
    return replace(score, reward=None, error=error)
