"""What advantages and losses see, and how a loss becomes the scalar that an engine differentiates."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import Row, columns_of, per_token, to_device
from rlcore.config.schema import Aggregation, CorrectionConfig, KlEstimator
from rlcore.contracts import Loss, Metrics, needs
from rlcore.correction import correction_weights
from rlcore.episodes import Group
from rlcore.errors import RunError
from rlcore.kl import estimate_kl

_AGGREGATED = "/aggregated"  # ends the name of a total that is weighted as the loss is


@dataclass
class Scored:
    """A whole batch without its failed episodes, as an advantage sees it."""

    groups: list[Group]  # with their rows, and each episode's named rewards
    rewards: Tensor  # [episodes]
    group: Tensor  # [episodes], an index into groups
    rows: list[Row]

    @classmethod
    def of(cls, groups: list[Group], rows: list[Row]) -> "Scored":
        rewards = [episode.score.reward for group in groups for episode in group.episodes]
        owners = [index for index, group in enumerate(groups) for _ in group.episodes]
        return cls(groups, torch.tensor(rewards, dtype=torch.float32), torch.tensor(owners), rows)

    @cached_property
    def episode(self) -> Tensor:
        """[trained tokens], an index into rewards."""
        return torch.from_numpy(np.repeat([row.episode for row in self.rows], [row.count for row in self.rows]))

    @cached_property
    def tokens(self) -> TensorDict:
        """[trained tokens]: sampler_logprobs, and what the advantage needs."""
        return columns_of(self.rows)

    @cached_property
    def token_rewards(self) -> Tensor:
        """[trained tokens]: a turn's reward on its last one, the rest on the episode's, and any KL term on each."""
        turns, start = torch.zeros(len(self.episode)), 0
        for row in self.rows:
            for count, reward in (pair for pair in row.turn_rewards if pair[0]):
                turns[start + count - 1] += reward
            start += row.count
        is_last = self.episode != torch.cat([self.episode[1:], self.episode.new_tensor([-1])])
        return turns + self.rewards.index_add(0, self.episode, -turns)[self.episode] * is_last

    def add_token_rewards(self, values: Tensor) -> None:
        self.token_rewards = self.token_rewards + values
        self.rewards = self.rewards.index_add(0, self.episode, values)

    def group_sum(self, values: Tensor) -> Tensor:
        """For each episode, the sum of `values` over its group."""
        # In fp32, the rounding of a mean of equal rewards, divided by eps, would pass for an advantage.
        return self.group.bincount(values.double())[self.group]

    def centred(self, values: Tensor) -> Tensor:
        """Less their group's mean. An episode whose value is NaN is left out of that, and gets 0."""
        return (values - self.group_sum(values.nan_to_num()) / self.group_sum(~values.isnan())).nan_to_num()

    def group_std(self, values: Tensor) -> Tensor:
        """With Bessel's correction, and likewise without NaN."""
        return (self.group_sum(self.centred(values) ** 2) / (self.group_sum(~values.isnan()) - 1).clamp(min=1)).sqrt()


@dataclass
class Tokens:
    """The trained tokens of some whole sequences, as a loss sees them. Every tensor is [trained tokens]."""

    logprobs: Tensor  # with its gradient
    old_logprobs: Tensor  # under the weights before this step's first update
    advantages: Tensor
    sequence: Tensor  # which sequence a token is in, counted from 0 in this call
    entropy: Tensor | None = None  # with its gradient, if the loss needs "entropy"
    ref_logprobs: Tensor | None = None  # if the loss needs "ref_logprobs"
    sampler_logprobs: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)  # the advantage's other tensors
    metrics: dict[str, Tensor] = field(default_factory=dict)
    teacher_logprobs: Tensor | None = None  # if the loss needs "teacher_logprobs"
    values: Tensor | None = None  # the critic's, if the loss or the advantage needs "values"
    group: Tensor | None = None  # like `sequence`; whole ones, if the loss needs "groups"

    @property
    def ratio(self) -> Tensor:
        """Of the new probability to the old."""
        return (self.logprobs - self.old_logprobs).clamp(max=20).exp()

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sequence."""
        return torch.zeros_like(values).index_add(0, self.sequence, values)[self.sequence]

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.sequence_sum(torch.ones_like(values))

    def log(self, name: str, values: Tensor) -> None:
        """Reports the mean of `values` over the step's trained tokens, or the maximum for "name/max"."""
        self.metrics[name] = values.detach().float().expand_as(self.logprobs)

    def log_aggregated(self, name: str, values: Tensor) -> None:
        """Reports `values` under algorithm.aggregation, as the loss is."""
        self.log(name + _AGGREGATED, values)


def clipped_surrogate(tokens: Tokens, ratio: Tensor, low: float, high: float) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A). It logs how often the bound holds."""
    plain, clipped = -tokens.advantages * ratio, -tokens.advantages * ratio.clamp(1 - low, 1 + high)
    tokens.log("clip_fraction", clipped > plain)
    return torch.where(clipped > plain, clipped, plain)


def set_weights(rows: Sequence[Row], aggregation: Aggregation, max_new_tokens: int = 1) -> None:
    """The weight of each row's tokens in the loss, from the counts of a whole mini-batch.

    The "sequence" of an aggregation is an episode, however many trajectories that has.
    """
    counts = Counter[int]()
    for row in rows:
        counts[row.episode] += row.count
    tokens, episodes = counts.total(), len(+counts)
    fixed = {"token-mean": tokens, "seq-mean-token-sum": episodes, "seq-mean-token-sum-norm": episodes * max_new_tokens}
    for row in rows:
        row.weight = 1 / max(fixed.get(aggregation, episodes * counts[row.episode]), 1)


@dataclass
class Objective:
    """A micro-batch's share of the mini-batch's loss. Shares are only ever added, so no split matters."""

    loss: Loss
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)
    old_is_sampler: bool = False

    @property
    def needs(self) -> set[str]:
        terms = {"ref_logprobs": self.kl_coef, "entropy": self.entropy_coef}
        return needs(self.loss) | {name for name, coefficient in terms.items() if coefficient}

    def __call__(self, batch: TensorDict, outputs: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """The scalar to differentiate, and totals for `add_totals`, which stay on the device."""
        logprobs = outputs["logprobs"]
        if not len(logprobs):
            return logprobs.sum(), {}
        tokens, correction = self._tokens(batch, outputs), None
        if tokens.sampler_logprobs is not None:
            gap = (logprobs.detach() if self.old_is_sampler else tokens.old_logprobs) - tokens.sampler_logprobs
            tokens.log("logprob_gap/mean", gap.abs())
            tokens.log("logprob_gap/max", gap.abs())
            if self.correction.applies:
                correction = correction_weights(self.correction, gap, tokens)
                # In a loss of whole sequences, a rejected token would get a gradient through its neighbours' values.
                tokens.logprobs = torch.where(correction > 0, logprobs, logprobs.detach())
        values = self.loss(tokens)
        if not isinstance(values, Tensor) or values.shape != logprobs.shape or not values.requires_grad:
            raise RunError(
                f"{type(self.loss).__name__} must return one value per trained token, computed from "
                f"tokens.logprobs: a tensor of shape {tuple(logprobs.shape)} with a gradient. Do not reduce it."
            )
        values = values if correction is None else values * correction
        if self.kl_coef:
            assert tokens.ref_logprobs is not None
            tokens.log("kl", kl := estimate_kl(logprobs, tokens.ref_logprobs, self.kl_estimator))
            values = values + self.kl_coef * kl
        if self.entropy_coef:
            values = values - self.entropy_coef * outputs["entropy"]
        tokens.log("entropy", outputs["entropy"])
        weights = to_device(per_token(batch, batch["sequences", "weight"]), logprobs.device)
        loss = (values * weights).sum()
        logged = {name: v * weights if name.endswith(_AGGREGATED) else v for name, v in tokens.metrics.items()}
        totals = {name: v.max() if name.endswith("/max") else v.sum() for name, v in logged.items()}
        return loss, {**totals, "loss": loss.detach()}

    def _tokens(self, batch: TensorDict, outputs: TensorDict) -> Tokens:
        logprobs = outputs["logprobs"]
        # Counted among the sequences that have a trained token, so that every index is below the number of tokens.
        sequence, group = (
            to_device(per_token(batch, owners).unique_consecutive(return_inverse=True)[1], logprobs.device)
            for owners in (torch.arange(len(batch["sequences"])), batch["sequences", "group"])
        )
        known = {name: to_device(column, logprobs.device) for name, column in batch["trained"].items()}
        known.pop("kept", None)
        return Tokens(
            logprobs=logprobs,
            old_logprobs=known.pop("old_logprobs", logprobs.detach()),
            advantages=known.pop("advantages"),
            sequence=sequence,
            entropy=outputs["entropy"] if "entropy" in self.needs else None,
            ref_logprobs=known.pop("ref_logprobs", None),
            sampler_logprobs=known.pop("sampler_logprobs", None),
            teacher_logprobs=known.get("teacher_logprobs"),
            values=known.get("values"),
            group=group,
            extras=known,
        )


def add_totals(parts: Iterable[Metrics]) -> Metrics:
    totals: Metrics = {}
    for part in parts:
        for name, value in part.items():
            peak = name.endswith("/max")
            totals[name] = max(totals.get(name, value), value) if peak else totals.get(name, 0.0) + value
    return totals


def means_of(updates: Sequence[Metrics], tokens: int) -> Metrics:
    """From the totals of some updates, which trained that many tokens."""
    means: Metrics = {}
    for name, total in add_totals(updates).items():
        if name in ("loss", "grad_norm") or name.endswith(_AGGREGATED):
            means[name.removesuffix(_AGGREGATED)] = fmean(each[name] for each in updates if name in each)
        else:
            means[name] = total if name.endswith("/max") else total / tokens
    return means
