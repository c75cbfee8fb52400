"""Builds a run's agents: the default one, and those that rows choose by name."""

from collections.abc import Mapping
from typing import Any

from rlcore.config import Config, build_component
from rlcore.contracts import Agent, AgentCapability, supports
from rlcore.episodes import Prompt
from rlcore.errors import UsageError, suggest
from rlcore.model import Model
from rlcore.registry import Registry
from rlcore.runtime.concurrency import resolved


class Agents:
    """A run's agents by name. The name None stands for the run's default agent."""

    def __init__(self, config: Config, model: Model) -> None:
        self._config = config
        self._model = model
        self._installed = Registry().names("agent")
        self.by_name: dict[str | None, Any] = {}
        self._meanings: dict[str, str | None] = {}  # This maps a name in a row to a key of `by_name`.

    def prepare(self) -> None:
        """Prepare the default agent, and build and prepare those in data.agents."""
        self._add(None, self._config.components.agent)
        for name, entry in self._config.data.agents.items():
            options = {"name": entry} if isinstance(entry, str) else entry or {}
            if not isinstance(options, Mapping):
                raise UsageError(f"data.agents.{name} must be an agent's name, or {{name: ..., option: ...}}.")
            own = {key: value for key, value in options.items() if key != "name"}
            self._add(name, build_component("agent", options.get("name", name), own, f"data.agents.{name}"))

    def named_by(self, prompt: Prompt) -> str | None:
        """Return the name of the agent that the prompt's row chooses, or None for the default agent.

        A row can name an installed or configured agent, but never a file.
        """
        key = self._config.data.agent_key
        if not (key and (name := str(prompt.row.get(key) or "").strip())):
            return None
        if name not in self._meanings:
            self._meanings[name] = self._meaning(name, f"{prompt.origin}: {key} is {name!r}")
        return self._meanings[name]

    def of(self, prompt: Prompt) -> Agent:
        """Return the agent that plays the prompt's episodes."""
        return self.by_name[prompt.agent]

    def state(self) -> Any:
        """Return the state of the named agents for a checkpoint.

        The default agent is saved like any other component.
        """
        named = {name: agent for name, agent in self.by_name.items() if name is not None}
        return {name: agent.state() for name, agent in named.items() if callable(getattr(agent, "state", None))}

    async def restore(self, state: Any) -> None:
        """Give each named agent its part of what `state` returned."""
        for name in state.keys() & self.by_name.keys():
            await resolved(self.by_name[name].restore(state[name]))

    async def close(self) -> None:
        """Close every agent that has a lifecycle."""
        for agent in self.by_name.values():
            if supports(agent, AgentCapability.LIFECYCLE):
                await agent.close()

    def _meaning(self, name: str, found: str) -> str | None:
        own = self._config.names["agent"]
        is_known = (
            supports(self.by_name[None], AgentCapability.FRAMING)
            or name.removesuffix("_agent") in self._config.data.agents
        )
        if name not in self.by_name and is_known:
            name = name.removesuffix("_agent")  # as in verl's data
        if name in self.by_name:
            return name
        if name in (own, f"{own}_agent"):
            return None
        try:
            if name not in self._installed:
                raise UsageError(f"It names no agent. {suggest(name, {*self._installed, *self._config.data.agents})}")
            self._add(name, build_component("agent", name, {}, f"data.agents.{name}"))
            return name
        except UsageError as error:
            raise UsageError(f"{found}. {error} To run agent={own} on every row, set data.agent_key=null.") from None

    def _add(self, name: str | None, agent: Any) -> None:
        self.by_name[name] = agent
        if supports(agent, AgentCapability.LIFECYCLE):
            agent.prepare(self._config, self._model)
