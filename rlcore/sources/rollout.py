"""The source that makes its groups by running agents against the rollout."""

import asyncio
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlcore.agents import Agents
from rlcore.concurrency import gather
from rlcore.config import Config
from rlcore.contracts import Extent, Metrics, Workers, needs
from rlcore.data.chat import Chat
from rlcore.data.prompts import load_prompts
from rlcore.episodes import Group, Prompt, Sampling
from rlcore.model import Model
from rlcore.policy import Policy
from rlcore.roles import EngineRole, RolloutRole
from rlcore.seeds import derive_seed
from rlcore.servers import ServerRollout
from rlcore.sources.drawing import Drawing, require_files
from rlcore.sources.refilling import refilled
from rlcore.sources.scoring import RewardsFailed, finish_scoring, report_failures, scored


@dataclass
class RolloutSource:
    needs = frozenset({"rollout"})
    supports = frozenset({"greedy", "metrics"})

    def prepare(self, config: Config, model: Model, training: bool) -> Extent:
        self._config, self._model, self._parts = config, model, config.components
        require_files(config, training)
        if isinstance(self._parts.rollout, ServerRollout):
            self._parts.rollout.prepare(config, model, training)
        self._agents, self._chat = Agents(config, model), Chat(model.tokenizer, config.data, model.vision)
        self._agents.prepare()
        self._train = load_prompts("train", config.data, model, self._agents) if training else []
        self._val = load_prompts("val", config.data, model, self._agents) if config.data.val_files is not None else []
        self._drawing = Drawing(config, self._train)
        self._parts.reward.prepare(self._train + self._val, self._drawing.extent)
        return self._drawing.extent

    async def start(self, policy: EngineRole | None, workers: Mapping[str, Workers]) -> None:
        self._rollout = RolloutRole(self._config, self._model, workers["rollout"], policy)
        await self._rollout.start()

    async def next_batch(self, step: int) -> list[Group]:
        refills = self._config.algorithm.filter_groups  # which would move the last, short batch into the run
        try:
            report_failures(groups := await self._draw(step, self._config.data.train_batch_size if refills else None))
            if refills:
                drawn = len(groups)
                groups = await refilled(groups, functools.partial(self._draw, step), self._config.algorithm)
                report_failures(groups[drawn:], is_batch=False)
        except (asyncio.CancelledError, RewardsFailed):  # after either, the run is saved
            await self._rollout.leave_policy()
            raise
        await self._rollout.sleep()
        return groups

    async def publish(self, version: int) -> None:
        await self._rollout.wake_with(version)

    async def validate(self, step: int) -> list[Group]:
        val = self._config.val
        length = val.max_new_tokens or self._config.rollout.max_new_tokens
        sampling = self._sampling(length, val.temperature, val.top_k, val.top_p, False)
        groups = await self._groups("val", step, dict(enumerate(self._val)), sampling, val.n)
        report_failures(groups)
        await self._rollout.settle()
        return groups

    def metrics(self) -> Metrics:
        return self._rollout.metrics()

    def state(self) -> Any:
        return {"drawing": self._drawing.state(), "replicas": self._rollout.states}

    async def restore(self, state: Any) -> None:
        self._drawing.restore(state["drawing"])
        await self._rollout.restore(state["replicas"])

    async def close(self) -> None:
        await self._parts.reward.close()
        await self._agents.close()
        if hasattr(self, "_rollout"):
            await self._rollout.close()

    async def _draw(self, step: int, size: int | None = None) -> list[Group]:
        rollout = self._config.rollout
        prompts = {occurrence: self._train[row] for occurrence, row in self._drawing.draw(size).items()}
        sampling = self._sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p, True)
        work = [self._groups("train", step, prompts, sampling, rollout.n)]
        if "greedy" in needs(self._parts.advantage):
            work.append(
                self._groups("greedy", step, prompts, self._sampling(rollout.max_new_tokens, 0, 0, 1, False), 1)
            )
        groups, *baselines = await gather(work)
        for greedy in baselines:
            report_failures(greedy, is_batch=False)
            for group, baseline in zip(groups, greedy, strict=True):
                group.greedy = baseline.episodes[0]
        self._parts.sampler.observe(groups)
        return groups

    def _sampling(self, length: int, temperature: float, top_k: int, top_p: float, trained: bool) -> Sampling:
        rollout = self._config.rollout
        stop_ids = tuple(sorted({*self._model.end_token_ids, *rollout.stop_token_ids}))
        keeps = trained and (top_k > 0 or top_p < 1)
        routes = trained and self._config.algorithm.routing_replay == "rollout"
        return Sampling(length, temperature, top_k, top_p, stop_ids, tuple(rollout.stop), keeps, routes)

    async def _groups(
        self, split: str, step: int, prompts: dict[int, Prompt], sampling: Sampling, size: int
    ) -> list[Group]:
        """Scored groups in the order of `prompts`, which are keyed by their occurrence in the run."""
        generate, tokenizer, context = self._rollout.generate, self._model.tokenizer, self._model.context_length

        async def group(occurrence: int, prompt: Prompt) -> Group:
            request = functools.partial(generate, (split, occurrence))
            seeds = [derive_seed(self._config.trainer.seed, split, occurrence, index) for index in range(size)]
            policies = [Policy(request, tokenizer, sampling, context, seed, 0, self._chat, prompt) for seed in seeds]
            episodes = await gather(self._agents.of(prompt)(prompt, policy) for policy in policies)
            self._rollout.release((split, occurrence))
            return await scored(Group(prompt, episodes, step, sampling.temperature), self._parts.reward)

        groups = await gather(group(*item) for item in prompts.items())
        await finish_scoring(groups, self._parts.reward)
        return groups
