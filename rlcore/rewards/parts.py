"""A reward as a sum of parts, which may come from other managers."""

import math
from collections.abc import Mapping
from typing import Any

from rlcore.config import build_component
from rlcore.contracts import RewardManager
from rlcore.episodes import Score


def build_manager(name: str, options: Mapping[str, Any], section: str) -> RewardManager:
    """`name` is as for `reward=`. Errors name the options as keys of `section`."""
    return build_component("reward", name, options, section)


def with_part(total: Score, name: str, weight: float, part: Score) -> Score:
    """None or NaN skips a part. An error in any part fails the episode, since the sum would be wrong."""
    reward, error = total.reward, total.error or part.error
    parts = total.parts | {f"{name}/{field}": value for field, value in part.parts.items()}
    if part.reward is not None and math.isfinite(part.reward):
        reward, parts[name] = (reward or 0.0) + weight * part.reward, part.reward
    return Score(None if error else reward, parts, error, total.prediction or part.prediction)
