"""The contract of a checkpoint format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from rlcore.contracts.capability import Capability

if TYPE_CHECKING:
    from rlcore.contracts.engine import Engine
    from rlcore.weights import Folder, StoredTensor


class CheckpointFormat(Protocol):
    """A format writes and reads an engine's state. The core commits and verifies the files."""

    def save(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> Callable[[], None]:
        """Begin a save on one worker. The returned function completes it on another thread, while training goes on."""

    def load(self, engine: Engine, folder: Folder, contents: Sequence[str]) -> None:
        """Load into one worker of any layout. Raise UsageError for a tensor that is missing or does not fit."""

    def weights(self, folder: Folder) -> dict[str, StoredTensor]:
        """Return the stored weights by their Hugging Face names, with no engine and no process group."""


class CheckpointCapability(Capability):
    """What a checkpoint format may declare."""

    OPTIMIZER = "optimizer", "It stores the optimiser's state beside the model's."
