"""inputs.json: what a run's names stood for when it began, so that a resumed run gets the same, or notices."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from rlcore.weights.storage import Folder

INPUTS = "inputs.json"
INITIAL = "initial"  # the folder in which a run writes first weights that were no Hugging Face folder, by role


@dataclass(frozen=True)
class Origin:
    """Where a model's first weights came from."""

    name: str  # the path as it was given, with any revision
    source: str  # the one folder or hub model that this meant
    revision: str | None = None  # a commit of the hub
    weights: str = ""  # a digest of a folder's tensors

    def differs_from(self, other: "Origin") -> bool:
        """False where the two cannot be compared, as a hub model cannot be with its download."""
        pairs = [(self.revision, other.revision), (self.weights, other.weights)]
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def equals(self, other: "Origin") -> bool:
        """Return whether the two are known to be the same weights, however their paths are spelled."""
        return bool(self.weights) and self.weights == other.weights


@dataclass
class Inputs:
    models: dict[str, Origin] = field(default_factory=dict)  # by role
    answers: str = ""  # a digest of what rewards read from the training rows
    code: dict[str, str] = field(default_factory=dict)  # a digest of each reward function's source
    reference_is_start: bool = False  # the reference is the checkpoint whose weights the run started from
    base: str = ""  # a fingerprint of the weights under the policy's adapter
    working_dir: str = ""  # against which the settings' relative paths were resolved

    @classmethod
    def read(cls, folder: Folder) -> "Inputs":
        """Empty for a folder without the file. If it is damaged, so is its checkpoint, which is then passed over."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            fields = json.loads(folder.read(INPUTS))
            return cls(**fields | {"models": {role: Origin(**origin) for role, origin in fields["models"].items()}})
        return cls()

    def as_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()
