"""Stops a run whose tool has stopped answering."""

import socket
import time

from rlcore import RunError
from rlcore.errors import Outage

# Both must be reached, so that neither a few bad calls nor a server's restart ends a run.
UNANSWERED_CALLS = 32
UNANSWERED_S = 120.0


class Health:
    """Counts one tool's consecutive calls without an answer. An answer that reports an error is still an answer."""

    def __init__(self) -> None:
        self._unanswered = 0
        self._since = 0.0

    def record(self, name: str, error: BaseException | None) -> None:
        """Note how a call ended, and raise RunError once the tool has been silent for too many calls and too long."""
        if not _is_unanswered(error):
            self._unanswered = 0
            return
        if not self._unanswered:
            self._since = time.monotonic()
        self._unanswered += 1
        seconds = time.monotonic() - self._since
        if self._unanswered >= UNANSWERED_CALLS and seconds >= UNANSWERED_S:
            raise RunError(
                f"The tool {name} has answered none of its last {self._unanswered} calls, in {seconds:.0f} seconds. "
                f"The last one failed with {type(error).__name__}: {error}\n"
                "Bring its server back, or raise agent.tool_timeout_s if it is only slow, and resume the run."
            )


def _is_unanswered(error: BaseException | None) -> bool:
    """Look for a connection error among the causes too, since HTTP libraries wrap it in their own classes."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, Outage | ConnectionError | TimeoutError | socket.gaierror):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
