"""The handle with which an agent generates."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rlcore.episodes import FinishReason, Generation, Prompt, Request, Sampling, Trajectory, text_of
from rlcore.runtime.seeds import derive_seed

if TYPE_CHECKING:
    from rlcore.data.chat import Chat
    from rlcore.model.chat.reading import Reading


@dataclass
class Policy:
    """Samples turns for one episode, within that episode's token budget."""

    request: Callable[[Request], Awaitable[Generation]]
    tokenizer: Any
    sampling: Sampling
    context_length: int
    seed: int
    spent: int = 0  # This many tokens have been sampled so far.
    chat: Chat | None = None  # A Conversation renders its messages with this.
    prompt: Prompt | None = None  # A trajectory that begins with this prompt's tokens gets its images.
    group_seed: int = 0  # A group's episodes share it, so that they can get the same random task.
    readings: list[Reading] = field(default_factory=list)  # There is one for each turn sampled so far.

    async def generate(
        self, trajectory: Trajectory, max_new_tokens: int | None = None, stop: Sequence[str] = (), branch: int = 0
    ) -> tuple[str, FinishReason]:
        """Extend `trajectory` by one turn, and return the turn's text and "stop" or "length".

        The same context gives the same turn, unless `branch` differs.
        """
        self._give_media(trajectory)
        start = len(trajectory)
        stops = (*self.sampling.stop, *stop)
        budget = self.sampling.max_new_tokens - self.spent
        budget = budget if max_new_tokens is None else min(budget, max_new_tokens)
        end = min(start + budget, self.context_length)
        reason: FinishReason = "abort"
        while reason == "abort" and len(trajectory) < end:  # An aborted request resumes where it stopped.
            sampling = replace(self.sampling, max_new_tokens=end - len(trajectory), stop=stops)
            seed = derive_seed(self.seed, trajectory.token_ids.tobytes(), *([branch] if branch else []))
            generation = await self.request(Request(trajectory.token_ids, sampling, seed, trajectory.media))
            if stops and len(trajectory) > start:
                generation = self._until_stop(trajectory.token_ids[start:].tolist(), generation, stops)
            trajectory.add_generation(generation)
            self.spent += len(generation.token_ids)
            reason = generation.finish_reason
        ids = trajectory.token_ids[start:]
        if len(ids) and int(ids[-1]) in self.sampling.stop_token_ids:
            ids = ids[:-1]
        reason = "stop" if reason == "stop" else "length"
        if self.chat is None:
            return text_of(ids, self.tokenizer, skip_special_tokens=True), reason
        parse = self.chat.call_parser(self.prompt.row) if self.prompt and reason == "stop" else None
        self.readings.append(self.chat.reader.read(text_of(ids, self.tokenizer), trajectory.token_ids[:start], parse))
        return self.readings[-1].response, reason

    def reading_of(self, response: str) -> Reading | None:
        """Return the reading of the latest sampled turn that has this text, or None if there is none."""
        return next((each for each in reversed(self.readings) if each.response.strip() == response.strip()), None)

    def _give_media(self, trajectory: Trajectory) -> None:
        if (prompt := self.prompt) and prompt.media:
            own = trajectory.media
            size = len(prompt.token_ids)
            if (not own or own[0].start >= size) and np.array_equal(trajectory.token_ids[:size], prompt.token_ids):
                trajectory.media = prompt.media + own

    def _until_stop(self, before: list[int], generation: Generation, stops: Sequence[str]) -> Generation:
        """Cut a resumed generation at a stop string that began before the abort, which the rollout cannot see."""
        reach = max(len(text.encode()) for text in stops)
        ids = generation.token_ids
        for count in range(1, min(reach, len(ids)) + 1):
            if any(text in self.tokenizer.decode(before[-reach:] + ids[:count]) for text in stops):
                kept = generation.kept_ids
                experts = generation.experts
                experts = None if experts is None else experts[: len(experts) - len(ids) + count]
                lists = (ids[:count], generation.logprobs[:count], generation.versions[:count])
                return Generation(*lists, "stop", kept and kept[:count], experts)
        return generation
