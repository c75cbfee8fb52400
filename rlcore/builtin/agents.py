"""The agent that answers once."""

from dataclasses import dataclass

from rlcore.agents.policy import Policy
from rlcore.contracts import AgentCapability
from rlcore.episodes import Episode, Prompt, Trajectory


@dataclass
class SingleTurn:
    supports = frozenset({AgentCapability.PROMPT_ONLY})

    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode:
        trajectory = Trajectory(prompt.token_ids)
        response, finish_reason = await policy.generate(trajectory)
        return Episode([trajectory], response, finish_reason)
