"""Post-training of language models by reinforcement and supervised learning."""

import os
from typing import TYPE_CHECKING

from rlcore.errors import RunError, UsageError
from rlcore.hookspecs import Command, Component, hookimpl
from rlcore.runtime.lazy import lazy_getattr

if TYPE_CHECKING:
    from rlcore.agents.conversation import Conversation
    from rlcore.agents.policy import Policy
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
    from rlcore.session.session import Session
    from rlcore.trainer.run import Result, evaluate, run

# Set on import, so that they also hold in workers and in users' reward code.
# For a hub model with only .bin files, transformers would ask the hub to open a pull request that converts it.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "Command",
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
    "Session",
    "Tokens",
    "ToolResult",
    "Trajectory",
    "UsageError",
    "evaluate",
    "hookimpl",
    "run",
]


# These are imported on first use, so that `import rlcore` does not pay for torch.
__getattr__ = lazy_getattr(__name__, __all__, ["episodes", "agents", "objective", "session.session", "trainer.run"])
