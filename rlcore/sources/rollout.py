"""The source that makes its groups by running agents against the rollout.

Under algorithm.max_staleness=k, the batches of the next k steps are under way too. Each prompt so has the longest time
that the bound allows, and which batch it is in does not depend on how long its episodes are.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from rlcore.agents import Agents
from rlcore.concurrency import gather
from rlcore.config import Config
from rlcore.config.recipe import flat_settings
from rlcore.contracts import Extent, Metrics, Workers, needs, supports
from rlcore.data.prompts import load_prompts
from rlcore.data.rows import Kept
from rlcore.data.splits import without_overlap
from rlcore.episodes import Group, Prompt, oldest_version
from rlcore.errors import RunError, UsageError
from rlcore.model import Model
from rlcore.rewards.manager import FunctionRewards
from rlcore.roles import EngineRole, RolloutRole
from rlcore.servers import ServerRollout
from rlcore.sources.backlog import Backlog, Draw
from rlcore.sources.drawing import Drawing, require_files
from rlcore.sources.failures import settle_failures
from rlcore.sources.playing import Player, sampling_of
from rlcore.sources.refilling import refilled
from rlcore.sources.reward_inputs import answers_digest, check_columns
from rlcore.sources.scoring import TurnRewardsAlone, finish_scoring, scored


@dataclass
class RolloutSource:
    needs = frozenset({"rollout"})
    supports = frozenset({"greedy", "metrics", "staleness", "files", "rows"})

    def prepare(self, config: Config, model: Model, training: bool) -> Extent:
        self._config, self._model, self._parts = config, model, config.components
        self._agents, self._reward = Agents(config, model), config.components.reward
        self._batches: dict[int, asyncio.Task[list[Group]]] = {}  # by step
        self._validation: asyncio.Future[list[Group]] | None = None
        agents = {
            key: value for key, value in flat_settings(config).items() if key.startswith(("agent.", "data.agent"))
        }
        self._backlog = Backlog(repr([sampling_of(config, model, "train"), agents]))
        require_files(config, training)
        if isinstance(self._parts.rollout, ServerRollout):
            self._parts.rollout.prepare(config, model, training)
        self._agents.prepare()
        self._train = load_prompts("train", config.data, model, self._agents) if training else Kept()
        self._val = (
            load_prompts("val", config.data, model, self._agents) if config.data.val_files is not None else Kept()
        )
        self._train = without_overlap(self._train, self._val, config.data)
        self._drawing, everything = Drawing(config, self._train), self._train + self._val
        if not supports(self._parts.rollout, "video"):
            for prompt in (each for each in everything if any(media.kind == "video" for media in each.media)):
                raise UsageError(
                    f"{prompt.origin} has a video, and rollout={config.names['rollout']} takes none. Change one."
                )
        has_no_function = type(self._reward) is FunctionRewards and self._reward.function is None
        if has_no_function and all(supports(self._agents.of(prompt), "turn_rewards") for prompt in everything):
            self._reward = TurnRewardsAlone()
        self._reward.prepare(everything, self._drawing.extent)
        check_columns(everything, config, self._agents, self._reward)
        code: dict[str, str] = getattr(self._reward, "code_digest", dict)()
        return replace(self._drawing.extent, answers=answers_digest(self._train, self._reward), code=code)

    def rows(self, split: str) -> Kept[Prompt]:
        return self._train if split == "train" else self._val

    def dropped(self, split: str) -> int:
        return self.rows(split).dropped

    async def start(self, policy: EngineRole | None, workers: Mapping[str, Workers]) -> None:
        self._rollout = RolloutRole(self._config, self._model, workers["rollout"], policy)
        self._player = Player(self._config, self._model, self._agents, self._reward, self._rollout)
        # A reward model shares the policy's workers, whose collectives must not interleave with those of training.
        self._turn = policy.lock if policy and "reward_model" in needs(self._reward) else nullcontext()
        await self._rollout.start()

    async def next_batch(self, step: int) -> list[Group]:
        staleness = self._config.algorithm.max_staleness
        for ahead in range(step, max(min(step + staleness, self._drawing.extent.steps), step) + 1):
            if ahead not in self._batches:
                self._batches[ahead] = asyncio.create_task(self._batch(ahead))
        groups = await self._batches[step]
        if step == 1 and isinstance(self._reward, TurnRewardsAlone):
            self._reward.check(groups)
        del self._batches[step], self._backlog.draws[step]
        if not staleness:
            await self._rollout.sleep()
        elif (oldest := min(oldest_version(group.episodes, step - 1) for group in groups)) < step - 1 - staleness:
            raise RunError(f"Step {step} has a token of version {oldest}. The rollout or the agent has misstated it.")
        return groups

    async def publish(self, version: int) -> None:
        if self._validation and not self._validation.done():  # which is to be of one version
            # A failed replica cannot go on before it has weights, and only the new ones are left.
            failure: asyncio.Future[Any] = asyncio.create_task(self._rollout.supervisor.awaits_policy.wait())
            await asyncio.wait([self._validation, failure], return_when=asyncio.FIRST_COMPLETED)
            failure.cancel()
        await self._rollout.wake_with(version)

    async def validate(self, step: int) -> list[Group]:
        self._validation = asyncio.ensure_future(self._player.play("val", step, dict(enumerate(self._val)), {}, True))
        groups = await self._finished(await self._validation, is_batch=True)
        if not self._rollout.runs_ahead:
            await self._rollout.settle()
        return groups

    async def sleep(self) -> None:
        await self._rollout.sleep()

    def metrics(self) -> Metrics:
        return self._rollout.metrics()

    def state(self) -> Any:
        own = {"backlog": self._backlog.state(), "agents": self._agents.state()}
        return {"drawing": self._drawing.state(), "replicas": self._rollout.states} | own

    def files(self) -> Callable[[], dict[str, bytes]]:
        return self._backlog.files()

    async def restore(self, state: Any, files: Mapping[str, bytes] | None = None) -> None:
        self._drawing.restore(state["drawing"])
        if "backlog" in state:
            self._backlog.restore(state["backlog"], files or {}, self._train, self._config.algorithm.max_staleness)
        await self._agents.restore(state.get("agents", {}))
        await self._rollout.restore(state["replicas"])

    async def close(self) -> None:
        for task in self._batches.values():
            task.cancel()
        await asyncio.gather(*self._batches.values(), return_exceptions=True)
        await self._agents.close()
        await self._reward.close()
        if hasattr(self, "_rollout"):
            await self._rollout.close()

    async def _batch(self, step: int) -> list[Group]:
        algorithm, draws, turns = self._config.algorithm, self._backlog.draws[step], itertools.count()

        async def draw(size: int | None) -> list[Group]:
            if (turn := next(turns)) == len(draws):  # or else a checkpoint has it
                draws.append(Draw(self._drawing.draw(size)))
            return await self._play(step, draws[turn], is_refill=turn > 0)

        # Refills would move the last, short batch into the run.
        groups = await draw(self._config.data.train_batch_size if algorithm.filter_groups else None)
        if algorithm.filter_groups:
            groups = await refilled(groups, draw, algorithm)
        for spare in draws[next(turns) :]:  # stored refills that the batch no longer needs
            groups += [Group(self._train[row], [], step, dropped=True, occurrence=o) for o, row in spare.rows.items()]
        return groups

    async def _play(self, step: int, draw: Draw, is_refill: bool) -> list[Group]:
        prompts = {occurrence: self._train[row] for occurrence, row in draw.rows.items()}

        async def play(split: str) -> list[Group]:
            await gather(scored(group, self._reward) for group in draw.finished[split].values())  # it may have changed
            is_batch = split == "train" and not is_refill
            is_full = is_batch and len(prompts) >= self._config.data.train_batch_size
            groups = await self._player.play(split, step, prompts, draw.finished[split], is_full)
            return await self._finished(groups, is_batch)

        splits = ["train", "greedy"] if "greedy" in needs(self._parts.advantage) else ["train"]
        groups, *baselines = await gather(map(play, splits))
        for greedy in baselines:
            for group, baseline in zip(groups, greedy, strict=True):
                group.greedy = baseline.episodes[0]
        if not draw.is_observed:
            self._parts.sampler.observe(groups)
            draw.is_observed = True
        return groups

    async def _finished(self, groups: list[Group], is_batch: bool) -> list[Group]:
        async with self._turn:
            await finish_scoring(groups, self._reward)
        settle_failures(groups, self._config.reward.on_error, is_batch)
        return groups
