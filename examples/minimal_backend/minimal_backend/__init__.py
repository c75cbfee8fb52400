import rlcore


@rlcore.hookimpl
def rlcore_engines() -> list[rlcore.Component]:
    return [rlcore.Component("minimal", "minimal_backend.engine:MinimalEngine")]


@rlcore.hookimpl
def rlcore_rollouts() -> list[rlcore.Component]:
    return [rlcore.Component("minimal", "minimal_backend.rollout:MinimalRollout")]
