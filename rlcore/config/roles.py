"""Other roles inherit the policy's settings, but for what their own sections change."""

from dataclasses import replace
from typing import Any

from rlcore.config.options import build, option_names
from rlcore.config.schema import Config
from rlcore.errors import UsageError, suggest

ROLES = ("reference", "teacher", "critic", "reward_model")


def config_of(config: Config, role: str) -> Config:
    if role == "policy":
        return config
    section, model = getattr(config, role), replace(config.model, lora_rank=0)
    if path := section.path:
        max_length = None if role == "reward_model" else model.max_length
        model = replace(model, path=path, revision=section.revision, max_length=max_length)
    common, engine = _changed([config.engine, config.components.engine], section.engine, f"{role}.engine")
    (optim,) = _changed([config.optim], getattr(section, "optim", {}), f"{role}.optim")
    return replace(
        config, model=model, engine=common, optim=optim, components=replace(config.components, engine=engine)
    )


def _changed(holders: list[Any], changes: dict[str, Any], section: str) -> list[Any]:
    known = [name for holder in holders for name in option_names(type(holder))]
    for unknown in set(changes) - set(known):
        raise UsageError(f"Unknown key {section}.{unknown}. {suggest(unknown, known)}")
    values = [{name: getattr(holder, name) for name in option_names(type(holder))} | changes for holder in holders]
    return [build(type(h), v, section, lambda text, _: text) for h, v in zip(holders, values, strict=True)]
