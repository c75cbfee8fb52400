"""The contract of a sampler, which chooses the rows of each batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rlcore.episodes import Group, Prompt


class Sampler(Protocol):
    """A sampler chooses the rows of each batch."""

    def start(self, prompts: Sequence[Prompt], seed: int) -> None:
        """Receive all training prompts, before the first draw."""

    def draw(self, count: int) -> list[int]:
        """Return the indices of the next `count` prompts."""

    def observe(self, groups: Sequence[Group]) -> None:
        """See the scored groups of a draw. Under algorithm.max_staleness, later draws may come first."""

    def state(self) -> Any:
        """Return its position, in a form that JSON can hold."""

    def restore(self, state: Any) -> None:
        """Go back to a position. This is called after `start`."""
