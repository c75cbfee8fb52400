"""The handle with which an agent generates."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlcore.episodes import FinishReason, Generation, Request, Sampling, Trajectory
from rlcore.seeds import derive_seed


@dataclass
class Policy:
    """Samples for one episode, within that episode's budget of tokens."""

    request: Callable[[Request], Awaitable[Generation]]
    tokenizer: Any
    sampling: Sampling
    context_length: int
    seed: int
    spent: int = 0  # sampled tokens so far

    async def generate(
        self, trajectory: Trajectory, max_new_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> tuple[str, FinishReason]:
        """Extends `trajectory` by one turn. Returns the turn's text, and "stop" or "length"."""
        start = len(trajectory)
        budget = self.sampling.max_new_tokens - self.spent
        budget = budget if max_new_tokens is None else min(budget, max_new_tokens)
        end = min(start + budget, self.context_length)
        reason: FinishReason = "abort"
        while reason == "abort" and len(trajectory) < end:  # an aborted request goes on where it was
            sampling = replace(self.sampling, max_new_tokens=end - len(trajectory), stop=(*self.sampling.stop, *stop))
            seed = derive_seed(self.seed, trajectory.token_ids.tobytes())
            generation = await self.request(Request(trajectory.token_ids, sampling, seed))
            trajectory.add_generation(generation)
            self.spent += len(generation.token_ids)
            reason = generation.finish_reason
        ids = trajectory.token_ids[start:].tolist()
        if ids and ids[-1] in self.sampling.stop_token_ids:
            ids.pop()
        return self.tokenizer.decode(ids, skip_special_tokens=True), "stop" if reason == "stop" else "length"
