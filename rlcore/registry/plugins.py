"""Finds the installed plugins, and the class behind a component's name."""

from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import pluggy

from rlcore import hookspecs
from rlcore.errors import UsageError, suggest
from rlcore.hookspecs import Command, Component
from rlcore.registry.targets import describe, is_target, load_target

HOOKS = {
    "engine": "rlcore_engines",
    "optim": "rlcore_optimizers",
    "rollout": "rlcore_rollouts",
    "device": "rlcore_devices",
    "loss": "rlcore_losses",
    "advantage": "rlcore_advantages",
    "reward": "rlcore_reward_managers",
    "checkpoint": "rlcore_checkpoint_formats",
    "agent": "rlcore_agents",
    "tool": "rlcore_tools",
    "source": "rlcore_sources",
    "sampler": "rlcore_samplers",
    "launcher": "rlcore_launchers",
    "logger": "rlcore_loggers",
}


@dataclass
class Plugin:
    """Records what one installed package offers, or the error that kept it from loading."""

    package: str
    version: str
    components: dict[str, list[Component]] = field(default_factory=dict)  # The keys are the kinds of component.
    error: str | None = None
    recipes: dict[str, str] = field(default_factory=dict)  # The recipes' files, by name.
    commands: list[Command] = field(default_factory=list)


class Registry:
    """Loads every plugin of the entry-point group "rlcore". One that fails does not affect the others."""

    def __init__(self) -> None:
        manager = _manager()
        self.hooks = manager.hook
        entries = sorted(entry_points(group="rlcore"), key=lambda entry: entry.name)
        self.plugins = [_load(entry, manager) for entry in entries]
        self.recipes = {name: Path(file) for plugin in self.plugins for name, file in plugin.recipes.items()}
        self._offers: dict[tuple[str, str], list[tuple[str, Component]]] = defaultdict(list)
        for plugin in self.plugins:
            for kind, components in plugin.components.items():
                for component in components:
                    self._offers[kind, component.name].append((plugin.package, component))

    def names(self, kind: str) -> list[str]:
        """Return the registered names of one kind of component, without importing any of them."""
        return [name for offered, name in self._offers if offered == kind]

    def conflicts(self) -> dict[tuple[str, str], str]:
        """Return an error message for each (kind, name) that is offered more than once."""
        return {
            (kind, name): f"The {kind} {name!r} is offered by {' and '.join(p for p, _ in offers)}. "
            "Uninstall one of them, or rename its component."
            for (kind, name), offers in self._offers.items()
            if len(offers) > 1
        }

    def load(self, kind: str, name: str) -> Any:
        """Import and return the class behind a registered name, "file.py:Class" or "module:Class"."""
        if conflict := self.conflicts().get((kind, name)):
            raise UsageError(conflict)
        if (kind, name) in self._offers:
            return load_target(self._offers[kind, name][0][1].target)
        if is_target(name):
            return load_target(name)
        lines = [f"No installed plugin offers the {kind} {name!r}. {suggest(name, self.names(kind))}"]
        lines += [f"{p.package} may offer it, but failed to load: {p.error}" for p in self.plugins if p.error]
        if not self.names(kind):
            lines.append("Install a plugin that has one: rlcore-fsdp brings an engine and a rollout.")
        raise UsageError("\n".join(lines))


def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("rlcore")
    manager.add_hookspecs(hookspecs)
    return manager


def _load(entry: EntryPoint, manager: pluggy.PluginManager) -> Plugin:
    plugin = Plugin(entry.dist.name, entry.dist.version) if entry.dist else Plugin(entry.name, "")
    try:
        # The plugin is tried alone first, so that a faulty one leaves nothing behind in the shared manager.
        module = entry.load()
        alone = _manager()
        alone.register(module)
        alone.check_pending()
        components = {kind: _offered(alone, hook, Component) for kind, hook in HOOKS.items()}
        recipes = {Path(file).stem: str(file) for files in alone.hook.rlcore_recipes() for file in files}
        commands = _offered(alone, "rlcore_commands", Command)
        manager.register(module)
        plugin.recipes = recipes
        plugin.commands = commands
        plugin.components = {kind: offered for kind, offered in components.items() if offered}
    except (Exception, SystemExit) as error:
        plugin.error = describe(error)
    return plugin


def _offered(manager: pluggy.PluginManager, hook: str, kind: type) -> list[Any]:
    results = getattr(manager.hook, hook)()
    if not all(isinstance(r, list | tuple) and all(isinstance(c, kind) for c in r) for r in results):
        raise TypeError(f"{hook} must return a list of rlcore.{kind.__name__}")
    return [component for result in results for component in result]
