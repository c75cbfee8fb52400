"""Implements on-policy distillation, in which a teacher scores the policy's own samples."""

from dataclasses import dataclass, replace

from torch import Tensor

from rlcore import Tokens
from rlcore.config import Fraction, NonNegative
from rlcore.objective import clipped_surrogate


@dataclass
class Distill:
    """This is PPO's clipped loss with the advantage log(teacher / old) + advantage_weight A, to lower reverse KL.

    Agarwal et al., 2023, "On-Policy Distillation of Language Models", in the sampled form of Lu et al., 2025,
    "On-Policy Distillation".
    """

    advantage_weight: NonNegative = 0.0  # Above 0, the reward's advantage is added with this weight.
    clip_low: Fraction = 0.2  # The ratio is clipped below 1 - clip_low.
    clip_high: NonNegative = 0.2  # The ratio is clipped above 1 + clip_high.

    @property
    def needs(self) -> set[str]:
        """The loss always needs a teacher, and needs rewards only if their advantage has a weight."""
        return {"teacher_logprobs", "rewards"} if self.advantage_weight else {"teacher_logprobs"}

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return each token's loss, and log the sampled KL to the teacher."""
        assert tokens.teacher_logprobs is not None
        kl = tokens.old_logprobs - tokens.teacher_logprobs
        tokens.log("teacher_kl", kl)
        taught = replace(tokens, advantages=self.advantage_weight * tokens.advantages - kl)
        return clipped_surrogate(taught, tokens.ratio, self.clip_low, self.clip_high)


async def no_reward() -> float:
    """Give 0 to rows that only the teacher judges. The function is async so that it starts no worker."""
    return 0.0
