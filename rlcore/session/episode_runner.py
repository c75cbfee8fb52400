"""Runs agents on prompts, and has their episodes scored."""

import asyncio
import functools
import logging
import traceback
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore.agents import Policy
from rlcore.agents.selection import Agents
from rlcore.config import Config
from rlcore.contracts import AgentCapability, Extent, Need, RolloutCapability, needs, supports
from rlcore.data.chat import Chat
from rlcore.episodes import Episode, Group, Prompt, Sampling, Score
from rlcore.errors import Outage, RunError, UsageError
from rlcore.model import Model
from rlcore.rewards.columns import check_columns
from rlcore.rewards.manager import FunctionRewards
from rlcore.rewards.on_error import AgentFailed, settle_failures
from rlcore.rewards.scoring import NoReward, TurnRewardsAlone, finish_scoring, scored
from rlcore.roles import EngineRole, RolloutRole
from rlcore.runtime.concurrency import gather
from rlcore.runtime.seeds import derive_seed

log = logging.getLogger("rlcore")


@dataclass
class Round:
    """A round is a set of prompts, with the settings that they are sampled by."""

    split: str  # "train", "val" or "greedy", which is part of each sample's seed
    step: int
    prompts: Mapping[int, Prompt]  # by occurrence
    sampling: Sampling
    episodes: int  # for each prompt
    finished: dict[int, Group] = field(default_factory=dict)  # by occurrence; these are not played again


class EpisodeRunner:
    """Owns a session's agents and its reward manager."""

    def __init__(self, config: Config, model: Model) -> None:
        self._config = config
        self._model = model
        self.agents = Agents(config, model)
        self.reward: Any = config.components.reward
        self.is_prepared = False
        self._has_worked = False  # an agent has returned an episode
        self._scoring_lock: AbstractAsyncContextManager[Any] = nullcontext()

    @functools.cached_property
    def chat(self) -> Chat:
        """This applies the chat template and the tokenizer, as the data settings ask."""
        return Chat(self._model.tokenizer, self._config.data, self._model.vision)

    @property
    def has_reward(self) -> bool:
        """True if the settings give a reward function or another reward manager."""
        reward = self._config.components.reward
        return not (type(reward) is FunctionRewards and reward.function is None)

    def prepare(self, training: bool) -> None:
        """Check the rollout's settings and set up the agents, which may change how rows are rendered."""
        rollout: Any = self._config.components.rollout
        if supports(rollout, RolloutCapability.SERVER):
            rollout.prepare(self._config, self._model, training)
        self.is_prepared = True
        self.agents.prepare()

    def accept(self, prompts: Sequence[Prompt], extent: Extent, needs_reward: bool = True) -> None:
        """Refuse prompts that cannot be sampled or scored."""
        if not supports(self._config.components.rollout, RolloutCapability.VIDEO):
            self._refuse_videos(prompts)
        if not self.has_reward:
            if all(supports(self.agents.of(prompt), AgentCapability.TURN_REWARDS) for prompt in prompts):
                self.reward = TurnRewardsAlone()
            elif not needs_reward:
                self.reward = NoReward()
        self.reward.prepare(prompts, extent)
        check_columns(prompts, self._config, self.agents, self.reward)

    def start(self, rollout: RolloutRole, policy: EngineRole | None) -> None:
        """Take the started rollout."""
        self._rollout = rollout
        # A reward model shares the policy's workers, whose collectives must not interleave with those of training.
        if policy and Need.REWARD_MODEL in needs(self.reward):
            self._scoring_lock = policy.lock

    def round(self, split: str, step: int, prompts: Mapping[int, Prompt]) -> Round:
        """Return a round with the settings' sampling for that split."""
        return Round(split, step, prompts, *sampling_of(self._config, self._model, split))

    async def training_groups(self, round: Round, greedy_finished: dict[int, Group], is_batch: bool) -> list[Group]:
        """Play and score a round, with a greedy episode for each group if the advantage needs one."""
        rounds = [round]
        if Need.GREEDY in needs(self._config.components.advantage):
            rounds.append(replace(self.round("greedy", round.step, round.prompts), finished=greedy_finished))

        async def groups_of(each: Round) -> list[Group]:
            await gather(scored(group, self.reward) for group in each.finished.values())  # the reward may have changed
            is_whole = is_batch and each is round
            is_full = is_whole and len(each.prompts) >= self._config.data.train_batch_size
            return await self.finish(await self.play(each, is_full), is_whole)

        groups, *baselines = await gather(map(groups_of, rounds))
        for greedy in baselines:
            for group, baseline in zip(groups, greedy, strict=True):
                group.greedy = baseline.episodes[0]
        return groups

    async def play(self, round: Round, is_batch: bool) -> list[Group]:
        """Return the groups in the order of the prompts, scored one by one but not yet as a batch.

        A few prompts may all fail by chance. That is an error only if they are a batch, or no agent has ever worked.
        """
        errors: list[tuple[str, Exception]] = []
        groups = await gather(self._group(round, occurrence, errors) for occurrence in round.prompts)
        if not errors:
            return groups
        origin, error = errors[0]
        total = len(groups) * round.episodes
        if len(errors) == total and (is_batch or not self._has_worked):
            error.add_note(f"The agent raised in all {total} episodes of a batch. This is from {origin}.")
            raise AgentFailed from error
        first = f"{origin}:\n{''.join(traceback.format_exception(error))}"
        fate = "count as wrong" if round.split == "val" else "are left out"
        log.warning("The agent raised in %d of %d episodes, which %s. First on %s", len(errors), total, fate, first)
        return groups

    async def finish(self, groups: list[Group], is_batch: bool) -> list[Group]:
        """Score the groups as a batch, and settle their failures."""
        async with self._scoring_lock:
            await finish_scoring(groups, self.reward)
        settle_failures(groups, self._config.reward.on_error, is_batch)
        return groups

    def policy(self, key: tuple[str, int], step: int, sampling: Sampling, seed: int, **more: Any) -> Policy:
        """Return a handle that samples. Requests with one `key` go to one replica, until `release`."""
        request = functools.partial(self._rollout.generate, key, due=step)
        return Policy(
            request, self._model.tokenizer, sampling, self._model.context_length, seed, chat=self.chat, **more
        )

    def release(self, key: tuple[str, int]) -> None:
        """Take note that no more requests have this key."""
        self._rollout.release(key)

    async def close(self) -> None:
        """Close the agents and the reward manager."""
        if self.is_prepared:
            await self.agents.close()
            await self.reward.close()

    async def _group(self, round: Round, occurrence: int, errors: list[tuple[str, Exception]]) -> Group:
        if occurrence not in round.finished:
            prompt = round.prompts[occurrence]
            key = (round.split, occurrence)
            seed = self._config.trainer.seed
            is_validation = round.split == "val"
            shared = {"prompt": prompt, "group_seed": derive_seed(seed, is_validation, occurrence)}
            seeds = [derive_seed(seed, round.split, occurrence, index) for index in range(round.episodes)]
            policies = [self.policy(key, round.step, round.sampling, each, **shared) for each in seeds]
            episodes = await gather(self._episode(prompt, policy, errors) for policy in policies)
            self.release(key)
            group = Group(prompt, episodes, round.step, round.sampling.temperature, occurrence=occurrence)
            group.is_validation = is_validation
            round.finished[occurrence] = await scored(group, self.reward)
        # Return copies, since later scoring must not reach what a checkpoint stores.
        group = round.finished[occurrence]
        return replace(group, episodes=list(map(replace, group.episodes)))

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
        if self._rollout.error:
            raise self._rollout.error
        if not isinstance(episode, Episode):
            raise RunError(f"{type(agent).__name__} must return an rlcore.Episode, not {episode!r:.80}.")
        if episode.reply is None and (reading := policy.reading_of(episode.response)):
            episode.reply = reading.reply
            if reading.reply.calls and episode.completion is None:
                episode.completion = [reading.message()]
        return episode

    def _refuse_videos(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if any(media.kind == "video" for media in prompt.media):
                rollout = self._config.names["rollout"]
                raise UsageError(f"{prompt.origin} has a video, and rollout={rollout} takes none. Change one.")


async def _uncancelled(playing: Awaitable[Episode]) -> Episode:
    try:
        return await playing
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("The agent awaited something that was cancelled.") from error


def sampling_of(config: Config, model: Model, split: str) -> tuple[Sampling, int]:
    """Return the sampling of "train", "val" or "greedy", and the number of episodes for each prompt."""
    rollout = config.rollout
    stop_ids = tuple(sorted({*model.end_token_ids, *rollout.stop_token_ids}))
    greedy = Sampling(rollout.max_new_tokens, 0, stop_token_ids=stop_ids, stop=tuple(rollout.stop))
    if split == "greedy":
        return greedy, 1
    own = config.val if split == "val" else rollout
    length = own.max_new_tokens or rollout.max_new_tokens
    sampling = replace(greedy, max_new_tokens=length, temperature=own.temperature, top_k=own.top_k, top_p=own.top_p)
    if split == "train":
        routes = config.algorithm.routing_replay == "rollout"
        sampling = replace(sampling, return_kept_ids=sampling.truncates, return_experts=routes)
    return sampling, own.n
