"""Turns a batch of scored groups into updates of the policy."""

import logging
import math
from dataclasses import dataclass, replace
from statistics import fmean

from tensordict import TensorDict

from rlcore import batches
from rlcore.config import Config
from rlcore.contracts import Metrics, needs
from rlcore.episodes import Group
from rlcore.errors import RunError
from rlcore.objective import Objective, Scored, add_totals, sequence_weights
from rlcore.roles import EngineRole

log = logging.getLogger("rlcore")


@dataclass
class Learner:
    config: Config
    objective: Objective
    policy: EngineRole
    reference: EngineRole | None

    async def learn(self, groups: list[Group], lr: float) -> Metrics:
        groups = [replace(g, episodes=[e for e in g.episodes if e.score.reward is not None]) for g in groups]
        groups = [g for g in groups if any(t.trained.any() for e in g.episodes for t in e.trajectories)]
        if not groups:
            log.warning("This batch has no token to train on, so the weights stay as they are.")
            return {"loss": 0.0, "grad_norm": 0.0, "lr": lr, "tokens/trained": 0}
        algorithm = self.config.algorithm
        size = algorithm.mini_batch_size or len(groups)
        batch = await self._prepare(groups, several_updates=size < len(groups) or algorithm.epochs > 1)
        owner = batch["sequences", "group"] // size
        mini_batches = (
            batches.split(batch, [(owner == index).nonzero()[:, 0].tolist() for index in owner.unique()])
            if size < len(groups)
            else [batch]
        )
        updates = [await self._update(each, lr) for _ in range(algorithm.epochs) for each in mini_batches]

        totals, tokens = add_totals(updates), len(batch["trained"])
        metrics = {k: v if k.endswith("/max") else v / (tokens * algorithm.epochs) for k, v in totals.items()}
        per_update = {name: fmean(update[name] for update in updates) for name in ("loss", "grad_norm")}
        return metrics | per_update | {"lr": lr, "tokens/trained": tokens}

    async def _prepare(self, groups: list[Group], several_updates: bool) -> TensorDict:
        """The batch, with all that must be known before the first update."""
        batch, advantage = batches.collate(groups), self.config.components.advantage
        trained = batch["trained"]
        if several_updates or "old_logprobs" in needs(advantage):
            trained["old_logprobs"] = (await self.policy.forward(batch))["logprobs"]
        if self.reference:
            trained["ref_logprobs"] = (await self.reference.forward(batch))["logprobs"]
        result = advantage(Scored.of(groups, batch))
        columns = result if isinstance(result, dict) else {"advantages": result}
        if getattr(columns.get("advantages"), "shape", None) != trained.shape:
            raise RunError(
                f"{type(advantage).__name__} must return one advantage per trained token. "
                "Index a tensor of one per episode with scored.episode."
            )
        trained.update({**columns, "advantages": columns["advantages"].float()})
        return batch

    async def _update(self, batch: TensorDict, lr: float) -> Metrics:
        rows = batch["sequences"]
        rows["weight"] = sequence_weights(rows["trained"], self.config.algorithm.aggregation)
        totals = await self.policy.forward_backward(batch, self.objective)
        gap, limit = totals.get("logprob_gap/mean", 0) / len(batch["trained"]), self.config.algorithm.max_logprob_gap
        if gap > limit:
            raise RunError(
                f"The sampler's and the trainer's log-probabilities differ by {gap:.3g} a token, above "
                f"algorithm.max_logprob_gap={limit}, so the gradient would be wrong. Likely causes: the rollout "
                "did not get the weights or kept a stale cache, an agent changed sampled tokens, or the model "
                "is unstable in bf16 (try model.dtype=float32)."
            )
        grad_norm = await self.policy.step(lr)
        if not math.isfinite(grad_norm):
            log.warning("The gradient is not finite, so this update is skipped. Check the loss and optim.lr.")
        return totals | {"grad_norm": grad_norm}
