"""rlcore's training engine and embedded rollout for transformers models."""

from pathlib import Path

import rlcore


@rlcore.hookimpl
def rlcore_engines() -> list[rlcore.Component]:
    return [rlcore.Component("fsdp", "rlcore_fsdp.engine:FsdpEngine")]


@rlcore.hookimpl
def rlcore_rollouts() -> list[rlcore.Component]:
    return [rlcore.Component("native", "rlcore_fsdp.native.rollout:NativeRollout")]


@rlcore.hookimpl
def rlcore_recipes() -> list[Path]:
    return sorted(Path(__file__).with_name("recipes").glob("*.yaml"))
