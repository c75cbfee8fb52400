"""Trained tokens as a loss sees them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlcore.objective.totals import AGGREGATED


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
        self.log(name + AGGREGATED, values)


def clipped_surrogate(tokens: Tokens, ratio: Tensor, low: float, high: float) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A). It logs how often the bound holds."""
    plain, clipped = -tokens.advantages * ratio, -tokens.advantages * ratio.clamp(1 - low, 1 + high)
    tokens.log("clip_fraction", clipped > plain)
    return torch.where(clipped > plain, clipped, plain)
