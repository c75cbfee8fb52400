from dataclasses import dataclass

import torch

import rlcore


@dataclass
class Scaled:
    scale: float = 1.0

    def __call__(self, tokens: rlcore.Tokens) -> torch.Tensor:
        return -self.scale * tokens.advantages * tokens.logprobs
