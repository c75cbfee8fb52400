"""The contracts of losses, advantages, agents, reward managers and samplers."""

import asyncio
import copy
import json
import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.agents.policy import Policy
from rlcore.batches import Row, rows_of, set_column
from rlcore.config import compose
from rlcore.contracts import AgentCapability, Extent, Need, needs, supports
from rlcore.data.chat import Chat
from rlcore.episodes import Episode, Generation, Group, Prompt, Request, Sampling, Score
from rlcore.model import Model
from rlcore.objective import Objective, Scored, set_weights
from rlcore.rewards.scoring import finish_scoring, scored
from rlcore.runtime.concurrency import gather
from rlcore.testing.base import Suite, micro_batches, ragged_groups
from rlcore.testing.runtime import tiny_run


def _rows(groups: list[Group]) -> list[Row]:
    """With every tensor that a loss or an advantage may need."""
    rows = rows_of(groups)
    index = torch.arange(sum(row.count for row in rows))
    for shift, name in enumerate(("old_logprobs", "ref_logprobs", "sampler_logprobs", "teacher_logprobs", "values")):
        set_column(rows, name, -2 + index.cos() + 0.3 * (index * (shift + 2)).sin())
    return rows


class LossSuite(Suite):
    def test_gradient_is_finite_and_not_zero(self) -> None:
        gradient = self._gradient([list(range(12))])
        assert gradient.isfinite().all()
        assert gradient.any()

    def test_gradient_is_the_same_in_any_micro_batches(self) -> None:
        whole = self._gradient([list(range(12))])
        for size in (4,) if Need.GROUPS in needs(self.component) else (1, 2, 4):
            torch.testing.assert_close(self._gradient(np.arange(12).reshape(-1, size).tolist()), whole)

    def _gradient(self, selections: list[list[int]]) -> Tensor:
        rows = _rows(ragged_groups())
        set_weights(rows, "token-mean")
        for row in rows:
            row.advantage = math.cos(row.episode)
        logprobs = (-2 + torch.arange(sum(row.count for row in rows)).cos()).requires_grad_()
        parts = micro_batches(rows, selections)
        for part, values in zip(parts, logprobs.split([len(part["trained"]) for part in parts]), strict=True):
            loss, _ = Objective(self.fresh())(part, TensorDict({"logprobs": values, "entropy": -values}))
            loss.backward(retain_graph=True)
        assert logprobs.grad is not None
        return logprobs.grad


class AdvantageSuite(Suite):
    """Each reward has one part, named "whole"."""

    def test_gives_a_finite_value_for_each_episode_or_token(self) -> None:
        groups = ragged_groups()
        for episode in groups[1].episodes:
            episode.score.reward = 0.1
        del groups[2].episodes[1:]  # as when the others have failed
        assert self._advantages(groups).isfinite().all()

    def test_higher_reward_gives_higher_advantage(self) -> None:
        groups = ragged_groups(responses=(1, 1, 1, 1))
        groups[0].episodes[0].score.reward = 0.0
        before = self._advantages(groups)[0]
        groups[0].episodes[0].score.reward = 5.0
        assert self._advantages(groups)[0] > before

    def _advantages(self, groups: list[Group]) -> Tensor:
        for group in groups:
            group.greedy = Episode([], score=Score(0.5))
            for episode in group.episodes:
                episode.score.parts = {"whole": episode.score.reward or 0.0}
        scored = Scored.of(groups, _rows(groups))
        result = self.fresh()(scored)
        advantages, like = (
            (result["advantages"], scored.episode) if isinstance(result, dict) else (result, scored.rewards)
        )
        assert advantages.shape == like.shape
        return advantages


class AgentSuite(Suite):
    def test_trains_on_exactly_the_sampled_tokens_within_the_budget(self, tmp_path: Path) -> None:
        config, agent, sampled = compose("grpo", tiny_run(tmp_path)), self.fresh(), list[int]()
        tokenizer = (model := Model.open(config.model)).tokenizer
        if supports(agent, AgentCapability.LIFECYCLE):
            agent.prepare(config, model)

        async def answer(request: Request) -> Generation:
            """Is interrupted after six tokens, as by a weight update."""
            budget = request.sampling.max_new_tokens
            ids = np.random.default_rng(request.seed).integers(2, 258, min(budget, 6)).tolist()
            sampled.extend(ids)
            return Generation(ids, [-i / 100 for i in ids], [0] * len(ids), "abort" if budget > 6 else "length")

        messages = [{"role": "user", "content": "Hello"}]
        row = {"prompt": messages}
        shown, tools = (
            agent.frame(row, messages, None) if supports(agent, AgentCapability.FRAMING) else (messages, None)
        )
        ids = tokenizer.apply_chat_template(shown, tools, add_generation_prompt=True)["input_ids"]
        prompt = Prompt(np.array(ids, np.int32), row, content=messages, messages=shown, tools=tools)
        policy = Policy(
            answer, tokenizer, Sampling(10, stop_token_ids=(1,)), 4096, 0, chat=Chat(tokenizer, config.data)
        )

        async def play() -> Episode:
            try:
                return await agent(prompt, policy)
            finally:
                if supports(agent, AgentCapability.LIFECYCLE):
                    await agent.close()

        episode = asyncio.run(play())
        assert 0 < len(sampled) <= 10
        assert [i for t in episode.trajectories for i in t.token_ids[t.trained]] == sampled
        np.testing.assert_allclose(np.concatenate([t.logprobs for t in episode.trajectories]), np.divide(sampled, -100))


class RewardManagerSuite(Suite):
    groups: ClassVar[list[Group]] = ragged_groups(responses=(7, 3, 9))  # "7" is the answer

    def test_scores_each_episode_alike_alone_and_concurrently(self) -> None:
        async def rewards() -> tuple[list[list[Any]], ...]:
            manager = self.fresh()
            manager.prepare([group.prompt for group in self.groups], Extent(1, 3, 3))
            first, second = copy.deepcopy(self.groups), copy.deepcopy(self.groups)
            try:
                await finish_scoring([await scored(group, manager) for group in first], manager)
                await finish_scoring(await gather(scored(group, manager) for group in second), manager)
            finally:
                await manager.close()
            return tuple([[e.score.reward for e in group.episodes] for group in run] for run in (first, second))

        alone, together = asyncio.run(rewards())
        assert alone == together
        assert list(map(len, alone)) == [len(group.episodes) for group in self.groups]
        assert all(math.isfinite(reward) for rewards in alone for reward in rewards)


class SamplerSuite(Suite):
    def test_draws_as_many_rows_as_asked_and_the_same_after_a_restore(self) -> None:
        groups = ragged_groups([3] * 7) + ragged_groups([3] * 4, responses=[1])

        def draws(restarts: bool) -> list[int]:
            sampler, drawn = self.fresh(), []
            sampler.start([group.prompt for group in groups], 5)
            for count in (3, 8, 5, 20):
                drawn += sampler.draw(count)
                sampler.observe([groups[index] for index in drawn[-count:]])
                if restarts:
                    state, sampler = json.dumps(sampler.state()), self.fresh()
                    sampler.start([group.prompt for group in groups], 5)
                    sampler.restore(json.loads(state))
            return drawn

        assert draws(restarts=True) == (drawn := draws(restarts=False))
        assert len(drawn) == 36
        assert set(drawn) <= set(range(11))
