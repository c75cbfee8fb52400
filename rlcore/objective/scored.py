"""A batch as an advantage estimator sees it."""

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
