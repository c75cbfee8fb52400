"""Turns a batch of scored groups into updates of the policy."""

import copy
import itertools
import logging
import math
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from rlcore.batches import Row, rows_of, set_column
from rlcore.config import Config
from rlcore.contracts import Metrics, needs, supports
from rlcore.episodes import Group
from rlcore.errors import RunError
from rlcore.objective import Objective, Scored, add_totals, set_weights
from rlcore.roles import EngineRole

log = logging.getLogger("rlcore")


def needs_reference(config: Config) -> bool:
    parts = config.components
    return "ref_logprobs" in Objective(parts.loss, config.algorithm.kl_coef).needs | needs(parts.advantage)


@dataclass
class Learner:
    config: Config
    policy: EngineRole
    reference: EngineRole | None  # None also where it is the policy without its adapters

    async def learn(self, groups: list[Group], lr: float) -> Metrics:
        groups = [replace(g, episodes=[e for e in g.episodes if e.score.reward is not None]) for g in groups]
        groups = [g for g in groups if any(t.trained.any() for e in g.episodes for t in e.trajectories)]
        if not groups:
            log.warning("This batch has no token to train on, so the weights stay as they are.")
            return {"loss": 0.0, "grad_norm": 0.0, "lr": lr, "tokens/trained": 0, "tokens/total": 0, "perf/flops": 0}
        epochs, size = self.config.algorithm.epochs, self.config.algorithm.mini_batch_size or len(groups)
        rows = await self._prepare(groups, several_updates=size < len(groups) or epochs > 1)
        mini_batches = [list(part) for _, part in itertools.groupby(rows, lambda row: row.group // size)]
        updates = [await self._update(each, lr) for _ in range(epochs) for each in mini_batches]

        totals, tokens = add_totals(updates), sum(row.count for row in rows)
        metrics = {k: v if k.endswith("/max") else v / (tokens * epochs) for k, v in totals.items()}
        metrics |= {name: fmean(update[name] for update in updates) for name in ("loss", "grad_norm")}
        passes = 2 if self.config.model.lora_rank else 3  # the backward pass costs two, or one without weights
        work = {
            "tokens/total": sum(len(row.ids) for row in rows),
            "perf/flops": passes * epochs * self.policy.flops_of(rows),
        }
        return metrics | {"lr": lr, "tokens/trained": tokens} | work

    async def cross_entropy(self, groups: list[Group]) -> float:
        """The mean over every trained token."""
        return -(await self.policy.logprobs(rows_of(groups))).double().mean().item()

    async def _prepare(self, groups: list[Group], several_updates: bool) -> list[Row]:
        """The rows, with all that must be known before the first update."""
        rows, advantage = rows_of(groups), self.config.components.advantage
        if several_updates or "old_logprobs" in needs(advantage):
            set_column(rows, "old_logprobs", await self.policy.logprobs(rows))
        if self.reference:
            set_column(rows, "ref_logprobs", await self.reference.logprobs(rows))
        elif needs_reference(self.config):
            set_column(rows, "ref_logprobs", await self.policy.logprobs(rows, "forward_without_adapters"))
        scored = Scored.of(groups, rows)
        result, tokens = advantage(scored), sum(row.count for row in rows)
        if isinstance(result, Tensor) and result.shape == scored.rewards.shape:
            advantages = result.tolist()
            for row in rows:
                row.advantage = advantages[row.episode]
        elif isinstance(result, dict) and getattr(result.get("advantages"), "shape", None) == (tokens,):
            for name, values in result.items():
                set_column(rows, name, values.float() if name == "advantages" else values)
        else:
            raise RunError(
                f"{type(advantage).__name__} must return a tensor of one advantage per episode, or a dict "
                'whose "advantages" has one per trained token.'
            )
        return rows

    async def _update(self, rows: list[Row], lr: float) -> Metrics:
        algorithm, parts = self.config.algorithm, self.config.components
        set_weights(rows, algorithm.aggregation)
        # A copy, so that a loss keeps no more in this process than it would in another.
        totals = await self.policy.forward_backward(rows, Objective(copy.copy(parts.loss), algorithm.kl_coef))
        gap = totals.get("logprob_gap/mean", 0) / sum(row.count for row in rows)
        usual = 0.01 if self.policy.dtype == torch.float32 else 0.25
        limit = usual if algorithm.max_logprob_gap == "auto" else algorithm.max_logprob_gap
        if gap > limit and not supports(parts.source, "off_policy"):
            raise RunError(
                f"The sampler's and the trainer's log-probabilities differ by {gap:.3g} a token, above "
                f"algorithm.max_logprob_gap={limit}, so the gradient would be wrong. Likely causes: the rollout did "
                "not get the weights or kept a stale cache, an agent changed sampled tokens, the model gives other "
                "results with a cache than without, or it is unstable in bf16 (try model.dtype=float32)."
            )
        grad_norm = await self.policy.step(lr)
        if not math.isfinite(grad_norm):
            log.warning("The gradient is not finite, so this update is skipped. Check the loss and optim.lr.")
        return totals | {"grad_norm": grad_norm}
