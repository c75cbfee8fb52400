"""This plugin adds a training engine for large dense and mixture-of-experts models, built on megatron-core."""

from pathlib import Path

import rlcore


@rlcore.hookimpl
def rlcore_engines() -> list[rlcore.Component]:
    """Register `engine=megatron`."""
    return [rlcore.Component("megatron", "rlcore_megatron.engine:MegatronEngine")]


@rlcore.hookimpl
def rlcore_checkpoint_formats() -> list[rlcore.Component]:
    """Register `checkpoint=megatron`."""
    return [rlcore.Component("megatron", "rlcore_megatron.checkpoint:MegatronFormat")]


@rlcore.hookimpl
def rlcore_recipes() -> list[Path]:
    """Register the recipes for large mixture-of-experts models."""
    return sorted(Path(__file__).with_name("recipes").glob("*.yaml"))
