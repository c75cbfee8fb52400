"""This plugin adds the FSDP training engine and the native rollout, both for transformers models."""

from pathlib import Path

import rlcore


@rlcore.hookimpl
def rlcore_engines() -> list[rlcore.Component]:
    """Register `engine=fsdp`."""
    return [rlcore.Component("fsdp", "rlcore_fsdp.engine:FsdpEngine")]


@rlcore.hookimpl
def rlcore_rollouts() -> list[rlcore.Component]:
    """Register `rollout=native`."""
    return [rlcore.Component("native", "rlcore_fsdp.native.rollout:NativeRollout")]


@rlcore.hookimpl
def rlcore_recipes() -> list[Path]:
    """Register the recipes for vision-language models."""
    return sorted(Path(__file__).with_name("recipes").glob("*.yaml"))
