"""The contract of a logger."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from rlcore.contracts.capability import Capability, Metrics

if TYPE_CHECKING:
    from rlcore.config import Config

Outcome = Literal["finished", "stopped", "failed"]  # "stopped" means by a signal or Ctrl-C, to go on later


class Logger(Protocol):
    """A logger is called in order on a thread of its own. An error or a hang in `log` or `close` is only a warning."""

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Begin or resume logging the run in `folder`."""

    def log(self, step: int, metrics: Metrics) -> None:
        """Show or store a step's metrics."""

    def close(self) -> None:
        """Flush all that was logged."""


class OutcomeLogger(Protocol):
    """The method of a logger that records how a run ended."""

    def set_outcome(self, outcome: Outcome) -> None:
        """Learn how the run ended. This is called before `close`."""


class LoggerCapability(Capability):
    """What a logger may declare."""

    OUTCOME = "outcome", "It records whether the run finished, was stopped or failed.", OutcomeLogger
    INLINE = "inline", "It is called on the run's own thread, and its errors end the run."
