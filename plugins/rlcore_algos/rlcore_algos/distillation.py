"""Learning from a teacher's opinion of the policy's own samples."""

from dataclasses import dataclass, replace

from torch import Tensor

from rlcore import Tokens
from rlcore.config import Fraction, NonNegative
from rlcore.objective import clipped_surrogate


@dataclass
class Distill:
    """The clipped loss of the advantage log(teacher / old) + advantage_weight A. It lowers each token's reverse KL.

    Agarwal et al., 2023, "On-Policy Distillation of Language Models", in the sampled form of Lu et al., 2025,
    "On-Policy Distillation".
    """

    advantage_weight: NonNegative = 0.0  # above 0, the reward trains too
    clip_low: Fraction = 0.2  # how far the ratio may fall
    clip_high: NonNegative = 0.2  # how far it may rise

    @property
    def needs(self) -> set[str]:
        return {"teacher_logprobs", "rewards"} if self.advantage_weight else {"teacher_logprobs"}

    def __call__(self, tokens: Tokens) -> Tensor:
        assert tokens.teacher_logprobs is not None
        tokens.log("teacher_kl", kl := tokens.old_logprobs - tokens.teacher_logprobs)
        taught = replace(tokens, advantages=self.advantage_weight * tokens.advantages - kl)
        return clipped_surrogate(taught, tokens.ratio, self.clip_low, self.clip_high)


async def no_reward() -> float:
    """For rows that only the teacher judges. It is async so that it starts no worker."""
    return 0.0
