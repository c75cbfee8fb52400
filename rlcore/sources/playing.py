"""Runs agents on prompts, and scores their episodes."""

import asyncio
import functools
import logging
import traceback
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace

from rlcore.agents import Agents
from rlcore.concurrency import gather
from rlcore.config import Config
from rlcore.contracts import RewardManager
from rlcore.data.chat import Chat
from rlcore.episodes import Episode, Group, Prompt, Sampling, Score
from rlcore.errors import Outage, RunError, UsageError
from rlcore.model import Model
from rlcore.policy import Policy
from rlcore.roles import RolloutRole
from rlcore.seeds import derive_seed
from rlcore.sources.failures import AgentFailed
from rlcore.sources.scoring import scored

log = logging.getLogger("rlcore")


@dataclass
class Player:
    config: Config
    model: Model
    agents: Agents
    reward: RewardManager
    rollout: RolloutRole

    def __post_init__(self) -> None:
        self._chat = Chat(self.model.tokenizer, self.config.data, self.model.vision)
        self._has_worked = False

    async def play(
        self, split: str, step: int, prompts: Mapping[int, Prompt], finished: dict[int, Group], is_batch: bool
    ) -> list[Group]:
        """In the order of `prompts`, and as yet without what only a whole batch can be scored by.

        Both mappings are by occurrence. Groups in `finished` are not played again, and new ones are added to it.
        A few prompts may all fail by chance. They end the run only if they are a batch, or none has ever worked.
        """
        sampling, size = sampling_of(self.config, self.model, split)
        errors = list[tuple[str, Exception]]()

        async def group(occurrence: int, prompt: Prompt) -> Group:
            if occurrence not in finished:
                request = functools.partial(self.rollout.generate, (split, occurrence), due=step)
                seeds = [derive_seed(self.config.trainer.seed, split, occurrence, index) for index in range(size)]
                common = (request, self.model.tokenizer, sampling, self.model.context_length)
                shared = derive_seed(self.config.trainer.seed, split == "val", occurrence)
                policies = [Policy(*common, seed, chat=self._chat, prompt=prompt, group_seed=shared) for seed in seeds]
                episodes = await gather(self._episode(prompt, policy, errors) for policy in policies)
                self.rollout.release((split, occurrence))
                played = Group(prompt, episodes, step, sampling.temperature, occurrence=occurrence)
                played.is_validation = split == "val"
                finished[occurrence] = await scored(played, self.reward)
            # Copies, since later scoring must not reach what a checkpoint stores.
            return replace(finished[occurrence], episodes=list(map(replace, finished[occurrence].episodes)))

        groups = await gather(group(*item) for item in prompts.items())
        if errors:
            (origin, error), total = errors[0], len(groups) * size
            if len(errors) == total and (is_batch or not self._has_worked):
                error.add_note(f"The agent raised in all {total} episodes of a batch. This is from {origin}.")
                raise AgentFailed from error
            first = f"{origin}:\n{''.join(traceback.format_exception(error))}"
            fate = "count as wrong" if split == "val" else "are left out"
            log.warning("The agent raised in %d of %d episodes, which %s. First on %s", len(errors), total, fate, first)
        return groups

    async def _episode(self, prompt: Prompt, policy: Policy, errors: list[tuple[str, Exception]]) -> Episode:
        agent = self.agents.of(prompt)
        try:
            episode = await _uncancelled(agent(prompt, policy))
            self._has_worked = True
        except (RunError, UsageError):
            raise
        except Exception as error:
            errors.append((prompt.origin, error))
            episode = Episode([], score=Score(None, error=traceback.format_exc(), is_outage=isinstance(error, Outage)))
        if self.rollout.error:
            raise self.rollout.error
        if not isinstance(episode, Episode):
            raise RunError(f"{type(agent).__name__} must return an rlcore.Episode, not {episode!r:.80}.")
        if episode.reply is None and (reading := policy.reading_of(episode.response)):
            episode.reply = reading.reply
            if reading.reply.calls and episode.completion is None:
                episode.completion = [reading.message()]
        return episode


async def _uncancelled(playing: Awaitable[Episode]) -> Episode:
    try:
        return await playing
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("The agent awaited something that was cancelled.") from error


def sampling_of(config: Config, model: Model, split: str) -> tuple[Sampling, int]:
    """For "train", "val" or "greedy", with the episodes of a prompt."""
    rollout, val = config.rollout, config.val
    stop_ids = tuple(sorted({*model.end_token_ids, *rollout.stop_token_ids}))
    greedy = Sampling(rollout.max_new_tokens, 0, stop_token_ids=stop_ids, stop=tuple(rollout.stop))
    if split == "greedy":
        return greedy, 1
    own = val if split == "val" else rollout
    length = own.max_new_tokens or rollout.max_new_tokens
    sampling = replace(greedy, max_new_tokens=length, temperature=own.temperature, top_k=own.top_k, top_p=own.top_p)
    if split == "train":
        routes = config.algorithm.routing_replay == "rollout"
        sampling = replace(sampling, return_kept_ids=sampling.truncates, return_experts=routes)
    return sampling, own.n
