"""Turns a batch of scored groups into updates of the policy, and of its critic."""

import copy
import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import Row, collate, rows_of, set_column
from rlcore.config import Config
from rlcore.contracts import Metrics, needs, supports
from rlcore.critic import ValueObjective, value_metrics
from rlcore.episodes import Group, oldest_version
from rlcore.errors import RunError
from rlcore.kl import KlCoefficient, estimate_kl
from rlcore.objective import Objective, Scored, means_of, set_weights
from rlcore.roles import EngineRole
from rlcore.roles.cast import columns_needed

log = logging.getLogger("rlcore")

_MOST_IDLE_STEPS = 3


class Learner:
    def __init__(self, config: Config, roles: Mapping[str, EngineRole]) -> None:
        self.config, self.roles, self.kl = config, roles, KlCoefficient(config.algorithm)
        self._penalises = bool(config.algorithm.kl_coef) and config.algorithm.kl_in == "reward"
        self._idle_steps = 0  # in a row, in which a fault kept the weights as they were
        self._idle_cause: str | None = None  # of the latest step

    @property
    def trained(self) -> list[EngineRole]:
        return [self.roles[name] for name in ("policy", "critic") if name in self.roles]

    async def learn(self, groups: list[Group], step: int, total_steps: int) -> Metrics:
        algorithm, lr = self.config.algorithm, self.config.optim.lr_at(step, total_steps)
        metrics = {"loss": 0.0, "grad_norm": 0.0, "lr": lr, "tokens/trained": 0, "tokens/total": 0, "perf/flops": 0}
        self._idle_cause = None
        if all(episode.score.reward is None for group in groups for episode in group.episodes):
            self._idle_cause = "the reward was None or NaN for every episode. Check reward.function"
        if not (groups := _trainable(groups)):
            log.warning("This batch has no token to train on, so the weights stay as they are.")
            return metrics
        # The gap of older tokens is mostly the policy's own change.
        self._is_stale = algorithm.max_staleness and any(oldest_version(g.episodes, step) < step - 1 for g in groups)
        size = algorithm.mini_batch_size or len(groups)
        rows = await self._rows(groups, several_updates=size < len(groups) or algorithm.epochs > 1)
        scored = Scored.of(groups, rows)
        if self._penalises:
            metrics["kl"] = self._penalise(scored)
        self._set_advantages(scored)
        mini_batches = [list(part) for _, part in itertools.groupby(rows, lambda row: row.group // size)]
        for each in mini_batches:
            set_weights(each, algorithm.aggregation, self.config.rollout.max_new_tokens)
        mini_batches *= algorithm.epochs
        metrics |= {"tokens/trained": sum(row.count for row in rows), "tokens/total": sum(len(r.ids) for r in rows)}

        if critic := self.roles.get("critic"):
            objective, critic_lr = ValueObjective(self.config.critic.clip), critic.config.optim.lr_at(step, total_steps)
            found = await self._train(critic, mini_batches, objective, critic_lr)
            found |= value_metrics(scored.tokens["values"], torch.cat([_column(row, "returns") for row in rows]))
            metrics["perf/flops"] += found.pop("perf/flops")
            metrics |= {f"critic/{name}": value for name, value in found.items()}
        if not critic or step > self.config.critic.warmup_steps:
            found = await self._train(self.roles["policy"], mini_batches, self._objective(), lr)
            metrics |= found | {"perf/flops": metrics["perf/flops"] + found["perf/flops"]}
        if squared := metrics.pop("correction/weight_squared", 0):
            metrics["correction/effective_share"] = metrics["correction/weight"] ** 2 / squared
        if algorithm.kl_target and "kl" in metrics:
            metrics["kl_coef"] = self.kl.value
            self.kl.observe(metrics["kl"], len(scored.rewards))
        return metrics

    def require_progress(self, step: int, total_steps: int) -> None:
        """Stops a run that cannot learn. It is called after each step."""
        self._idle_steps = self._idle_steps + 1 if self._idle_cause else 0
        if self._idle_steps >= _MOST_IDLE_STEPS or self._idle_steps == step == total_steps:
            raise RunError(f"Nothing was learnt in the last {self._idle_steps} steps, because {self._idle_cause}.")

    async def cross_entropy(self, groups: list[Group]) -> float:
        """The mean over every trained token."""
        logprobs = [await self.roles["policy"].logprobs(rows_of(part)) for part in self._in_parts(groups)]
        return -torch.cat(logprobs).double().mean().item()

    async def evaluate(self, groups: list[Group]) -> Metrics:
        """The loss and what it logs, with no update."""
        rows: list[Row] = []
        found = []
        for part in self._in_parts(groups):
            own = await self._rows(part, several_updates=False)
            found.append(await self.roles["policy"].logprobs(own))
            groups_before, episodes_before = (rows[-1].group + 1, rows[-1].episode + 1) if rows else (0, 0)
            rows += [
                replace(row, group=row.group + groups_before, episode=row.episode + episodes_before) for row in own
            ]
        logprobs = torch.cat(found).requires_grad_()
        self._set_advantages(Scored.of(groups, rows))
        set_weights(rows, self.config.algorithm.aggregation, self.config.rollout.max_new_tokens)
        _, totals = self._objective()(collate(rows), TensorDict(logprobs=logprobs, entropy=0 * logprobs))
        return means_of([{name: total.item() for name, total in totals.items() if name != "entropy"}], len(logprobs))

    def _in_parts(self, groups: list[Group]) -> list[list[Group]]:
        """A call to the workers cannot be cancelled, so none takes much longer than a training step."""
        size = 4 * self.config.data.train_batch_size
        return [groups[start : start + size] for start in range(0, len(groups), size)]

    async def _rows(self, groups: list[Group], several_updates: bool) -> list[Row]:
        """With all that the models must say of them before the first update."""
        algorithm, roles, policy = self.config.algorithm, self.roles, self.roles["policy"]
        rows, wanted = rows_of(groups, algorithm.routing_replay == "rollout"), columns_needed(self.config)
        is_asked_early = "old_logprobs" in needs(self.config.components.advantage) or self._penalises
        if algorithm.routing_replay == "trainer":
            set_column(rows, "old_logprobs", await policy.route(rows))
        elif algorithm.old_logprobs == "trainer" and (several_updates or is_asked_early):
            set_column(rows, "old_logprobs", await policy.logprobs(rows))
        if algorithm.old_logprobs == "sampler":
            set_column(rows, "old_logprobs", torch.cat([_column(row, "sampler_logprobs") for row in rows]))
        for column, role in {"ref_logprobs": "reference", "teacher_logprobs": "teacher", "values": "critic"}.items():
            if role in roles:
                set_column(rows, column, await roles[role].logprobs(rows))
            elif column in wanted:
                set_column(rows, column, await policy.logprobs(rows, "forward_without_adapters"))
        return rows

    def _penalise(self, scored: Scored) -> float:
        """Takes the KL term off the rewards. Returns its mean."""
        tokens = scored.tokens
        kl = estimate_kl(tokens["old_logprobs"], tokens["ref_logprobs"], self.config.algorithm.kl_estimator)
        scored.add_token_rewards(-self.kl.value * kl)
        return kl.mean().item()

    def _set_advantages(self, scored: Scored) -> None:
        advantage, rows = self.config.components.advantage, scored.rows
        result, tokens = advantage(scored), sum(row.count for row in rows)
        required = ("advantages", "returns") if "critic" in self.roles else ("advantages",)
        if isinstance(result, Tensor) and result.shape == scored.rewards.shape and len(required) == 1:
            advantages = result.tolist()
            for row in rows:
                row.advantage = advantages[row.episode]
        elif isinstance(result, dict) and all(getattr(result.get(n), "shape", None) == (tokens,) for n in required):
            for name, values in result.items():
                set_column(rows, name, values.float() if name in required else values)
        else:
            raise RunError(
                f"{type(advantage).__name__} must return a tensor of one advantage per episode, or a dict "
                'whose "advantages" has one per trained token. With a critic, it needs the dict, with "returns" too.'
            )

    def _objective(self) -> Objective:
        algorithm = self.config.algorithm
        return Objective(
            self.config.components.loss,
            self.kl.value if algorithm.kl_in == "loss" else 0.0,
            algorithm.kl_estimator,
            algorithm.entropy_coef,
            self.config.correction,
            algorithm.old_logprobs == "sampler",
        )

    async def _train(self, role: EngineRole, mini_batches: list[list[Row]], objective: Any, lr: float) -> Metrics:
        updates: list[Metrics] = []
        for rows in mini_batches:
            # A copy, so that a loss keeps no more in this process than it would in another.
            given = replace(objective, loss=copy.copy(objective.loss)) if role.name == "policy" else objective
            totals = await role.forward_backward(rows, given)
            if not updates or self.config.algorithm.old_logprobs == "trainer":  # or else the updates widen it
                self._check_gap(totals.get("logprob_gap/mean", 0) / sum(row.count for row in rows), role.dtype)
            if not math.isfinite(grad_norm := await role.step(lr)):
                log.warning("The gradient is not finite, so this update is skipped. Check the loss and optim.lr.")
            updates.append(totals | {"grad_norm": grad_norm})
        if not any(math.isfinite(update["grad_norm"]) for update in updates):
            self._idle_cause = f"the {role.name}'s gradient was not finite. Check the loss, the rewards and optim.lr"
        tokens = sum(row.count for rows in mini_batches for row in rows)
        return means_of(updates, tokens) | {"lr": lr, "perf/flops": sum(map(role.training_flops_of, mini_batches))}

    def _check_gap(self, gap: float, dtype: torch.dtype) -> None:
        limit = self.config.algorithm.gap_limit(dtype == torch.float32)
        if gap > limit and not self._is_stale and not supports(self.config.components.source, "off_policy"):
            raise RunError(
                f"The sampler's and the trainer's log-probabilities differ by {gap:.3g} a token, above "
                f"algorithm.max_logprob_gap={limit}, so the gradient would be wrong. Likely causes: the rollout did "
                "not get the weights or kept a stale cache, an agent changed sampled tokens, the model gives other "
                "results with a cache than without, or it is unstable in bf16 (try model.dtype=float32)."
            )


def _trainable(groups: list[Group]) -> list[Group]:
    groups = [replace(g, episodes=[e for e in g.episodes if e.score.reward is not None]) for g in groups]
    return [g for g in groups if not g.dropped and any(t.trained.any() for e in g.episodes for t in e.trajectories)]


def _column(row: Row, name: str) -> Tensor:
    return torch.from_numpy(row.columns[name])
