"""The hooks that a plugin may implement. Each kind of component has its contract in rlcore.contracts."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from rlcore.config import Config

hookspec = pluggy.HookspecMarker("rlcore")
hookimpl = pluggy.HookimplMarker("rlcore")


@dataclass(frozen=True)
class Component:
    """Something that a run can choose by name. `target`, "module:Class", is imported only then."""

    name: str
    target: str


@dataclass(frozen=True)
class Command:
    """A subcommand of `rlcore`. `target`, "module:function", is imported only when it runs.

    The function gets the words after the command's name, as they were typed.
    """

    name: str
    target: str
    summary: str  # for `rlcore --help`


@hookspec
def rlcore_engines() -> list[Component] | None:
    """Engines, which hold a model and train it."""


@hookspec
def rlcore_optimizers() -> list[Component] | None:
    """Optimisers, which update the shards of the weights."""


@hookspec
def rlcore_rollouts() -> list[Component] | None:
    """Rollouts, which sample tokens."""


@hookspec
def rlcore_devices() -> list[Component] | None:
    """Kinds of hardware."""


@hookspec
def rlcore_losses() -> list[Component] | None:
    """Losses, which give one value per trained token."""


@hookspec
def rlcore_advantages() -> list[Component] | None:
    """Advantage estimators."""


@hookspec
def rlcore_reward_managers() -> list[Component] | None:
    """Reward managers, which score episodes."""


@hookspec
def rlcore_checkpoint_formats() -> list[Component] | None:
    """Ways to write an engine's state."""


@hookspec
def rlcore_agents() -> list[Component] | None:
    """Agents, which turn a prompt into an episode."""


@hookspec
def rlcore_tools() -> list[Component] | None:
    """Tools, which an agent offers to the model."""


@hookspec
def rlcore_sources() -> list[Component] | None:
    """Sources, which give the loop its groups."""


@hookspec
def rlcore_samplers() -> list[Component] | None:
    """Samplers, which choose the rows of each batch."""


@hookspec
def rlcore_launchers() -> list[Component] | None:
    """Launchers, which provide the processes that hold the models."""


@hookspec
def rlcore_loggers() -> list[Component] | None:
    """Loggers, which show or store metrics."""


@hookspec
def rlcore_recipes() -> list[Path] | None:
    """YAML files, each of which then runs by its name."""


@hookspec
def rlcore_commands() -> list[Command] | None:
    """Subcommands of `rlcore`."""


@hookspec
def rlcore_run_started(config: Config, folder: Path) -> None:
    """The config and the data have passed their checks, and models are about to load."""


@hookspec
def rlcore_step_ended(step: int, metrics: dict[str, float]) -> None:
    """A step's metrics are final. Validation before training is step 0."""


@hookspec
def rlcore_checkpoint_saved(step: int, path: str) -> None:
    """The checkpoint or final model at `path`, which may be a URL, is complete."""


@hookspec
def rlcore_run_ended(error: BaseException | None) -> None:
    """The run is over, and `error` is what ended it early."""
