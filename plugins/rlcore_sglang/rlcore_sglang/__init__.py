"""This plugin adds a rollout that samples from SGLang servers."""

import rlcore


@rlcore.hookimpl
def rlcore_rollouts() -> list[rlcore.Component]:
    """Register `rollout=sglang`."""
    return [rlcore.Component("sglang", "rlcore_sglang.rollout:SglangRollout")]
