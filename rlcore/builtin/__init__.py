"""The core's own components, which register as any plugin's do."""

from rlcore.hookspecs import Component, hookimpl


def _in(module: str, **classes: str) -> list[Component]:
    return [Component(name, f"rlcore.builtin.{module}:{cls}") for name, cls in classes.items()]


@hookimpl
def rlcore_devices() -> list[Component]:
    return _in("devices", cpu="Cpu", cuda="Cuda")


@hookimpl
def rlcore_losses() -> list[Component]:
    return _in("losses", clipped="Clipped", cross_entropy="CrossEntropy")


@hookimpl
def rlcore_advantages() -> list[Component]:
    return _in("advantages", grpo="Grpo")


@hookimpl
def rlcore_reward_managers() -> list[Component]:
    return [Component("function", "rlcore.rewards.manager:FunctionRewards")]


@hookimpl
def rlcore_checkpoint_formats() -> list[Component]:
    return _in("hf_format", hf="HuggingFaceFormat")


@hookimpl
def rlcore_agents() -> list[Component]:
    return _in("agents", single_turn="SingleTurn")


@hookimpl
def rlcore_sources() -> list[Component]:
    return _in("rollout_source", rollout="RolloutSource")


@hookimpl
def rlcore_samplers() -> list[Component]:
    return _in("samplers", shuffled="Shuffled", sequential="Sequential")


@hookimpl
def rlcore_launchers() -> list[Component]:
    return _in("inline", inline="Inline")


@hookimpl
def rlcore_loggers() -> list[Component]:
    return _in("loggers", console="Console", file="File")
