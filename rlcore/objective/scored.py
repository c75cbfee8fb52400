"""Defines a batch as an advantage estimator sees it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batches import Row, columns_of
from rlcore.episodes import Group


@dataclass
class Scored:
    """Holds a whole batch, without its failed episodes, for an advantage estimator."""

    groups: list[Group]  # They have their data rows, and each episode's named rewards.
    rewards: Tensor  # [episodes]
    group: Tensor  # [episodes], an index into groups
    rows: list[Row]

    @classmethod
    def of(cls, groups: list[Group], rows: list[Row]) -> "Scored":
        """Collect each episode's reward and the index of its group."""
        rewards = [episode.score.reward for group in groups for episode in group.episodes]
        owners = [index for index, group in enumerate(groups) for _ in group.episodes]
        return cls(groups, torch.tensor(rewards, dtype=torch.float32), torch.tensor(owners), rows)

    @cached_property
    def episode(self) -> Tensor:
        """For each trained token, the index of its episode in `rewards`."""
        return torch.from_numpy(np.repeat([row.episode for row in self.rows], [row.count for row in self.rows]))

    @cached_property
    def tokens(self) -> TensorDict:
        """The trained tokens' columns: sampler_logprobs, and whatever the advantage needs."""
        return columns_of(self.rows)

    @cached_property
    def token_rewards(self) -> Tensor:
        """The reward of each trained token.

        A turn's reward is on its last token, the rest is on the episode's last token, and any KL term is on every
        token.
        """
        turns = torch.zeros(len(self.episode))
        start = 0
        for row in self.rows:
            for count, reward in row.turn_rewards:
                if count:
                    turns[start + count - 1] += reward
            start += row.count
        is_last = self.episode != torch.cat([self.episode[1:], self.episode.new_tensor([-1])])
        return turns + self.rewards.index_add(0, self.episode, -turns)[self.episode] * is_last

    def add_token_rewards(self, values: Tensor) -> None:
        """Add a reward to each trained token, and their sum to each episode's reward."""
        self.token_rewards = self.token_rewards + values
        self.rewards = self.rewards.index_add(0, self.episode, values)

    def group_sum(self, values: Tensor) -> Tensor:
        """Return, for each episode, the sum of `values` over its group."""
        # In fp32, the rounding of a mean of equal rewards, divided by eps, would pass for an advantage.
        return self.group.bincount(values.double())[self.group]

    def centred(self, values: Tensor) -> Tensor:
        """Subtract each group's mean. An episode whose value is NaN is left out of the mean, and gets 0."""
        return (values - self.group_sum(values.nan_to_num()) / self.group_sum(~values.isnan())).nan_to_num()

    def group_std(self, values: Tensor) -> Tensor:
        """Return, for each episode, its group's standard deviation, with Bessel's correction and without NaNs."""
        return (self.group_sum(self.centred(values) ** 2) / (self.group_sum(~values.isnan()) - 1).clamp(min=1)).sqrt()
