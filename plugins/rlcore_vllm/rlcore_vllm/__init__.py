"""This plugin adds a rollout that samples from vLLM servers."""

import rlcore


@rlcore.hookimpl
def rlcore_rollouts() -> list[rlcore.Component]:
    """Register `rollout=vllm`."""
    return [rlcore.Component("vllm", "rlcore_vllm.rollout:VllmRollout")]
