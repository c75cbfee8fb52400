"""The agent that answers once."""

from dataclasses import dataclass

from rlcore.episodes import Episode, Prompt, Trajectory
from rlcore.policy import Policy


@dataclass
class SingleTurn:
    supports = frozenset({"prompt_only"})

    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode:
        trajectory = Trajectory(prompt.token_ids)
        response, finish_reason = await policy.generate(trajectory)
        return Episode([trajectory], response, finish_reason)
