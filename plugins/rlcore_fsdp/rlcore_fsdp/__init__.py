"""rlcore's training engine and embedded rollout for transformers models."""

import rlcore


@rlcore.hookimpl
def rlcore_engines() -> list[rlcore.Component]:
    return [rlcore.Component("fsdp", "rlcore_fsdp.engine:FsdpEngine")]


@rlcore.hookimpl
def rlcore_rollouts() -> list[rlcore.Component]:
    return [rlcore.Component("native", "rlcore_fsdp.native.rollout:NativeRollout")]
