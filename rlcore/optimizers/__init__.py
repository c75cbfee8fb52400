"""The shipped optimisers, and what every engine does around an optimiser's step."""

from rlcore.optimizers.adamw import AdamW
from rlcore.optimizers.stepping import clip_by_norm, state_bytes

__all__ = ["AdamW", "clip_by_norm", "state_bytes"]
