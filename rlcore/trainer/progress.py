"""Stops a run that cannot learn."""

from collections.abc import Sequence

from rlcore.contracts import Metrics
from rlcore.episodes import Group
from rlcore.errors import RunError

_MOST_IDLE_STEPS = 3


class ProgressGuard:
    """Counts the steps in a row in which a fault kept the weights as they were."""

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._idle_steps = 0
        self._cause: str | None = None

    def observe(self, groups: Sequence[Group], metrics: Metrics) -> None:
        """Count a trained step as idle if it had no rewards or its gradient was not finite."""
        self._cause = None
        if all(episode.reward is None for group in groups for episode in group.episodes):
            self._cause = "the reward was None or NaN for every episode. Check reward.function"
        for role, name in (("critic", "critic/skipped_updates"), ("policy", "skipped_updates")):
            if metrics.get(name) == 1:
                self._cause = f"the {role}'s gradient was not finite. Check the loss, the rewards and optim.lr"
        self._idle_steps = self._idle_steps + 1 if self._cause else 0

    def check(self, step: int) -> None:
        """Raise RunError after three idle steps in a row, or if the run ends in two, or in its only step."""
        ends_idle = step == self._total_steps and self._idle_steps >= min(2, step)
        if self._idle_steps >= _MOST_IDLE_STEPS or ends_idle:
            raise RunError(f"Nothing was learnt in the last {self._idle_steps} steps, because {self._cause}.")
