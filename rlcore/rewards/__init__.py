"""Runs rewards that are Python functions, and offers what a manager needs to combine them with others."""

from typing import TYPE_CHECKING

from rlcore.runtime.lazy import lazy_getattr

if TYPE_CHECKING:
    from rlcore.rewards.manager import FunctionRewards
    from rlcore.rewards.parts import build_manager, with_part
    from rlcore.rewards.scorers import Answer, answer_of, exact, gsm8k, judges_answer, math

__all__ = [
    "Answer",
    "FunctionRewards",
    "answer_of",
    "build_manager",
    "exact",
    "gsm8k",
    "judges_answer",
    "math",
    "with_part",
]

# Every reward worker starts in this package, and must start quickly.
__getattr__ = lazy_getattr(__name__, __all__, ["scorers", "parts", "manager"])
