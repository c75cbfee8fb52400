"""The KL term: its estimators, and a coefficient that may follow a target."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlcore.config.schema import AlgorithmConfig, KlEstimator


def estimate_kl(logprobs: Tensor, ref_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """From the policy's samples. Schulman, 2020, "Approximating KL Divergence"."""
    log_ratio = ref_logprobs - logprobs
    if estimator == "k3":
        log_ratio = log_ratio.clamp(max=20)
        return log_ratio.expm1() - log_ratio
    return -log_ratio if estimator == "k1" else log_ratio.square() / 2 if estimator == "k2" else log_ratio.abs()


@dataclass
class KlCoefficient:
    """Ziegler et al., 2019, "Fine-Tuning Language Models from Human Preferences"."""

    algorithm: AlgorithmConfig
    factor: float = 1.0  # so that a resumed run still heeds algorithm.kl_coef

    @property
    def value(self) -> float:
        return self.algorithm.kl_coef * (self.factor if self.algorithm.kl_target else 1)

    def observe(self, kl: float, episodes: int) -> None:
        if (target := self.algorithm.kl_target) and kl == kl:
            error = min(max(kl / target - 1, -0.2), 0.2)
            self.factor *= 1 + error * min(episodes / self.algorithm.kl_horizon, 1)

    def state(self) -> Any:
        return self.factor

    def restore(self, state: Any) -> None:
        self.factor = state
