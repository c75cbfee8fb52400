"""Defines what advantages and losses see, and builds the scalar that an engine differentiates."""

from rlcore.objective.kl import estimate_kl
from rlcore.objective.policy_objective import Objective, set_weights
from rlcore.objective.scored import Scored
from rlcore.objective.tokens import Tokens, clipped_surrogate
from rlcore.objective.totals import add_totals, means_of

__all__ = ["Objective", "Scored", "Tokens", "add_totals", "clipped_surrogate", "estimate_kl", "means_of", "set_weights"]
