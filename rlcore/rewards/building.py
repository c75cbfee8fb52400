"""Builds a reward manager for another one to use."""

from collections.abc import Mapping
from typing import Any

from rlcore.config import build_component
from rlcore.contracts import RewardManager


def build_manager(name: str, options: Mapping[str, Any], section: str) -> RewardManager:
    """`name` is as for `reward=`. Errors name the options as keys of `section`."""
    return build_component("reward", name, options, section)
