"""Post-training of language models by reinforcement and supervised learning."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlcore.errors import RunError, UsageError
from rlcore.garbage import uncollected
from rlcore.hookspecs import Component, hookimpl

if TYPE_CHECKING:
    from rlcore.api import Result, evaluate, run
    from rlcore.conversation import Conversation
    from rlcore.episodes import (
        Episode,
        Generation,
        Group,
        Media,
        Prompt,
        Request,
        Sampling,
        Score,
        ToolResult,
        Trajectory,
    )
    from rlcore.objective import Scored, Tokens
    from rlcore.policy import Policy

# Set on import, so that they also hold in workers and in users' reward code.
# For a hub model with only .bin files, transformers would ask the hub to open a pull request that converts it.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "Component",
    "Conversation",
    "Episode",
    "Generation",
    "Group",
    "Media",
    "Policy",
    "Prompt",
    "Request",
    "Result",
    "RunError",
    "Sampling",
    "Score",
    "Scored",
    "Tokens",
    "ToolResult",
    "Trajectory",
    "UsageError",
    "evaluate",
    "hookimpl",
    "run",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import rlcore` does not pay for torch.
    if name in __all__:
        for module in ("episodes", "policy", "conversation", "objective", "api"):
            with uncollected():
                names = vars(import_module(f"rlcore.{module}"))
            if name in names:
                return names[name]
    raise AttributeError(f"module 'rlcore' has no attribute {name!r}")
