"""The source that makes its groups by running agents against the rollout."""

import functools
import logging
import math
from dataclasses import dataclass

from rlcore.concurrency import gather
from rlcore.config import Config
from rlcore.data.prompts import load_prompts
from rlcore.episodes import Group, Prompt, Sampling
from rlcore.errors import RunError, UsageError
from rlcore.model import Model
from rlcore.policy import Policy
from rlcore.roles import EngineRole, RolloutRole
from rlcore.seeds import derive_seed

log = logging.getLogger("rlcore")


@dataclass
class RolloutSource:
    def prepare(self, config: Config, model: Model, training: bool) -> int:
        self._config, self._model, self._parts = config, model, config.components
        data, trainer = config.data, config.trainer
        required = "train_files" if training else "val_files"
        if getattr(data, required) is None:
            raise UsageError(f"data.{required} is required: a file, a folder, a hub name or a list of them.")
        self._train = load_prompts("train", data, model) if training else []
        self._val = load_prompts("val", data, model) if data.val_files is not None else []
        size = data.train_batch_size
        self._rows = trainer.total_steps * size if trainer.total_steps else trainer.total_epochs * len(self._train)
        total_steps = math.ceil(self._rows / size) if training else 0
        self._parts.reward.prepare(self._train + self._val, total_steps)
        if training:
            self._parts.sampler.start(self._train, trainer.seed)
        self._rollout: RolloutRole | None = None
        return total_steps

    async def start(self, policy: EngineRole | None) -> None:
        self._rollout = RolloutRole(self._config, self._model, policy)
        await self._rollout.start()
        if policy:
            await self.publish(0)

    async def next_batch(self, step: int) -> list[Group]:
        assert self._rollout
        size, rollout = self._config.data.train_batch_size, self._config.rollout
        drawn = (step - 1) * size
        prompts = [self._train[index] for index in self._parts.sampler.draw(min(size, self._rows - drawn))]
        sampling = self._sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p, True)
        groups = await self._groups("train", step, dict(enumerate(prompts, drawn)), sampling, rollout.n)
        self._parts.sampler.observe(groups)
        await self._rollout.sleep()
        return groups

    async def publish(self, version: int) -> None:
        assert self._rollout
        await self._rollout.wake_with(version)

    async def validate(self, step: int) -> list[Group]:
        val = self._config.val
        length = val.max_new_tokens or self._config.rollout.max_new_tokens
        sampling = self._sampling(length, val.temperature, val.top_k, val.top_p, False)
        return await self._groups("val", step, dict(enumerate(self._val)), sampling, val.n)

    async def close(self) -> None:
        await self._parts.reward.close()
        if self._rollout:
            await self._rollout.close()

    def _sampling(self, length: int, temperature: float, top_k: int, top_p: float, trained: bool) -> Sampling:
        rollout = self._config.rollout
        stop_ids = tuple(sorted({*self._model.end_token_ids, *rollout.stop_token_ids}))
        keeps = trained and (top_k > 0 or top_p < 1)
        return Sampling(length, temperature, top_k, top_p, stop_ids, tuple(rollout.stop), return_kept_ids=keeps)

    async def _groups(
        self, split: str, step: int, prompts: dict[int, Prompt], sampling: Sampling, size: int
    ) -> list[Group]:
        """Scored groups in the order of `prompts`, which are keyed by their occurrence in the run."""
        assert self._rollout
        generate, tokenizer, context = self._rollout.generate, self._model.tokenizer, self._model.context_length

        async def group(occurrence: int, prompt: Prompt) -> Group:
            request = functools.partial(generate, occurrence)
            seeds = [derive_seed(self._config.trainer.seed, split, occurrence, index) for index in range(size)]
            policies = [Policy(request, tokenizer, sampling, context, seed) for seed in seeds]
            episodes = await gather(self._parts.agent(prompt, policy) for policy in policies)
            done = Group(prompt, episodes, step, sampling.temperature)
            for episode, score in zip(episodes, await self._parts.reward.score(done), strict=True):
                episode.score = score
                if score.reward is not None and not math.isfinite(score.reward):
                    score.reward = None
            return done

        groups = await gather(group(*item) for item in prompts.items())
        _report_failures(groups)
        return groups


def _report_failures(groups: list[Group]) -> None:
    scores = [(group.prompt.origin, episode.score) for group in groups for episode in group.episodes]
    errors = [f"{origin}:\n{score.error}" for origin, score in scores if score.error]
    if errors and all(score.reward is None for _, score in scores):
        raise RunError(f"The reward failed on all {len(scores)} episodes of a batch. First on {errors[0]}")
    if errors:
        log.warning(
            "The reward failed on %d of %d episodes, which are left out. First on %s",
            len(errors),
            len(scores),
            errors[0],
        )
