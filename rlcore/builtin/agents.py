"""The default agent, which answers a prompt once."""

from dataclasses import dataclass

from rlcore.agents.policy import Policy
from rlcore.contracts import AgentCapability
from rlcore.episodes import Episode, Prompt, Trajectory


@dataclass
class SingleTurn:
    """Samples one reply to the prompt, with no tools and no further turns."""

    supports = frozenset({AgentCapability.PROMPT_ONLY})

    async def __call__(self, prompt: Prompt, policy: Policy) -> Episode:
        """Return an episode with one trajectory, which holds the prompt and the reply."""
        trajectory = Trajectory(prompt.token_ids)
        response, finish_reason = await policy.generate(trajectory)
        return Episode([trajectory], response, finish_reason)
