"""Rewards that are Python functions, and what a manager needs to combine them with others."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlcore.rewards.manager import FunctionRewards
    from rlcore.rewards.parts import build_manager, with_part

__all__ = ["FunctionRewards", "build_manager", "with_part"]
_MODULES = {"FunctionRewards": "manager", "build_manager": "parts", "with_part": "parts"}


def __getattr__(name: str) -> Any:
    # Imported on first use, since every reward worker starts in this package.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
