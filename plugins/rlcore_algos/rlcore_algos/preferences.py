"""Trains on preference pairs, whether the data gives them or the rewards rank them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore import Scored, Tokens
from rlcore.config import Positive
from rlcore.contracts import Need


@dataclass
class Preference:
    """A group's best episode gets 1, its worst gets -1, and the others get 0. Equal rewards make no pair.

    On sampled episodes this gives online DPO: Guo et al., 2024, "Direct Language Model Alignment from Online AI
    Feedback".
    """

    needs = frozenset({Need.GROUPS})

    def __call__(self, scored: Scored) -> Tensor:
        """Return one sign per episode. Among episodes with the same reward, the first is chosen."""
        signs = torch.zeros_like(scored.rewards)
        sizes = scored.group.bincount().tolist()
        for own, rewards in zip(signs.split(sizes), scored.rewards.split(sizes), strict=True):
            own[rewards.argmax()] += 1
            own[rewards.argmin()] -= 1
        return signs


@dataclass
class Dpo:
    """The loss is -log sigmoid(beta m), where m is log(p / ref) of the chosen episode minus that of the rejected.

    Rafailov et al., 2023, "Direct Preference Optimization".
    """

    beta: Positive = 0.1  # This scales the log-ratios. A larger value keeps the policy nearer the reference.

    # Every token carries its pair's loss, so that aggregation gives the mean over pairs.
    needs = frozenset({Need.GROUPS, Need.REF_LOGPROBS, Need.SEQ_MEAN_TOKEN_MEAN})

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return the pair's loss at each of its tokens, and log the margin and the accuracy."""
        assert tokens.group is not None and tokens.ref_logprobs is not None
        signed = tokens.advantages * (tokens.logprobs - tokens.ref_logprobs)
        margin = self.beta * torch.zeros_like(signed).index_add(0, tokens.group, signed)[tokens.group]
        tokens.log_aggregated("margin", margin)
        tokens.log_aggregated("accuracy", (margin.sign() + 1) / 2)  # a tie counts half
        return -F.logsigmoid(margin)
