"""The agent for an environment that resets and steps, such as a game or a simulated user."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore import Conversation, Episode, Policy, Prompt, UsageError
from rlcore.config import Config, Count, Positive
from rlcore.contracts import AgentCapability
from rlcore.episodes import Message
from rlcore.model import Model, joined
from rlcore_algos.agents.chatting import Chatting, content_of
from rlcore_algos.calling import Cleanups, Thread, asked_for, load_callable, within
from rlcore_algos.tools.functions import as_result


@dataclass
class EnvironmentAgent(Chatting):
    environment: Any  # a class, or file.py:Class, of which each episode gets an instance
    options: dict[str, Any] = field(default_factory=dict)  # for its constructor
    max_turns: Count = 8  # replies
    timeout_s: Positive = 60.0  # for each call of it

    supports = Chatting.supports | {AgentCapability.TURN_REWARDS}

    def prepare(self, config: Config, model: Model) -> None:
        self._class, self._cleanups = load_callable(self.environment, "agent.environment"), Cleanups()
        if not all(callable(getattr(self._class, method, None)) for method in ("reset", "step")):
            raise UsageError(f"agent.environment must be a class with reset and step, unlike {self.environment}.")

    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode:
        thread, made = Thread(), list[Any]()  # one thread, which some libraries insist on

        async def ask(function: Any, *args: Any, **kwargs: Any) -> Any:
            return await within(self.timeout_s, thread.call(function, *args, **kwargs))

        async def close() -> None:
            try:
                await ask(lambda: made[0].close() if made and hasattr(made[0], "close") else None)
            finally:
                thread.close()

        try:
            await ask(lambda: made.append(self._class(**self.options)))
            return await self._play(made[0], ask, prompt, policy)
        finally:
            await self._cleanups.run(close())

    async def close(self) -> None:
        if hasattr(self, "_cleanups"):
            await self._cleanups.finish()

    async def _play(self, environment: Any, ask: Any, prompt: Prompt, policy: Policy) -> Episode:
        # A group's episodes are compared with each other, so they must meet the same task.
        given = {"row": prompt.row, "seed": policy.group_seed % 2**32}
        names = asked_for(environment.reset, tuple(given), "The environment's reset")
        first = await ask(environment.reset, **{name: given[name] for name in names})
        chat, info, turns = Conversation.of(prompt, policy, self.history), None, 0
        first = first[0] if isinstance(first, tuple) else first
        goes_on = first is None or chat.rewrite(_merged(chat.messages, _messages(first)))
        while goes_on:
            await chat.reply(self.max_tokens_per_turn)
            action = chat.episode().answer.strip()
            turns += 1
            observation, reward, terminated, truncated, info = _outcome(await ask(environment.step, action))
            if reward is not None:
                chat.trajectory.add_reward(reward)
            if not terminated and (truncated or turns == self.max_turns):
                chat.finish_reason = "length"
                break
            goes_on = not terminated and chat.add(*_messages(observation))
        figures = {str(k): float(v) for k, v in (info or {}).items() if isinstance(v, numbers.Real)}
        return replace(chat.episode(), metrics=figures | {"turns": turns})


def _outcome(returned: Any) -> tuple[Any, Any, Any, Any, Any]:
    match returned:
        case (observation, reward, terminated, truncated, Mapping() | None as info):
            return observation, reward, terminated, truncated, info
        case (observation, reward, done, Mapping() | None as info):
            return observation, reward, done, False, info
        case (observation, reward, done):
            return observation, reward, done, False, None
    raise UsageError(
        "The environment's step must return (observation, reward, done) or (observation, reward, terminated, "
        f"truncated, info), not {returned!r:.80}."
    )


def _messages(observation: Any) -> list[Message]:
    listed = observation if isinstance(observation, list) else [observation]
    if listed and all(isinstance(each, dict) and "role" in each and "content" in each for each in listed):
        return listed
    return [{"role": "user", "content": content_of(as_result(observation))}]


def _merged(messages: list[Message], added: list[Message]) -> list[Message]:
    """Some templates refuse two user messages in a row."""
    if not messages[-1]["role"] == added[0]["role"] == "user":
        return messages + added
    content = joined([messages[-1]["content"], "\n\n", added[0]["content"]])
    return [*messages[:-1], messages[-1] | {"content": content}, *added[1:]]
