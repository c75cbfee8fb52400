"""inputs.json records what a run's paths and names pointed to, so a resumed run gets the same or notices a change."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from rlcore.weights.storage import Folder

INPUTS = "inputs.json"
INITIAL = "initial"  # a run writes starting weights that were not a Hugging Face folder here, by role


@dataclass(frozen=True)
class Origin:
    """An origin says where a model's starting weights came from."""

    name: str  # the path as it was given, with any revision
    source: str  # the one folder or hub model that this meant
    revision: str | None = None  # a commit of the hub
    weights: str = ""  # a digest of a folder's tensors

    def differs_from(self, other: "Origin") -> bool:
        """Return whether the two are known to differ. A hub model cannot be compared with its download."""
        pairs = [(self.revision, other.revision), (self.weights, other.weights)]
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def equals(self, other: "Origin") -> bool:
        """Return whether the two are known to be the same weights, however their paths are spelled."""
        return bool(self.weights) and self.weights == other.weights


@dataclass
class Inputs:
    """These are digests and origins of what a run reads, which its settings alone do not identify."""

    models: dict[str, Origin] = field(default_factory=dict)  # by role
    answers: dict[str, str] = field(default_factory=dict)  # a digest of each column that rewards read
    code: dict[str, str] = field(default_factory=dict)  # a digest of each reward function's source
    reference_is_start: bool = False  # the reference is the checkpoint whose weights the run started from
    base: str = ""  # a fingerprint of the weights under the policy's adapter
    working_dir: str = ""  # against which the settings' relative paths were resolved

    @classmethod
    def read(cls, folder: Folder) -> "Inputs":
        """Read a folder's inputs.json, or return empty inputs if it is missing or damaged.

        A damaged file also fails its checkpoint's checksums, so that checkpoint is skipped.
        """
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            fields = json.loads(folder.read(INPUTS))
            return cls(**fields | {"models": {role: Origin(**origin) for role, origin in fields["models"].items()}})
        return cls()

    def as_json(self) -> bytes:
        """Return the contents of inputs.json."""
        return json.dumps(asdict(self), indent=1).encode()
