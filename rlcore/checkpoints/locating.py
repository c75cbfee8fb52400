"""Finds the checkpoints behind a path that a user gave."""

from contextlib import suppress

import yaml

from rlcore.checkpoints.manifest import MANIFEST, steps_in
from rlcore.errors import UsageError
from rlcore.weights.storage import Folder


def checkpoints_at(location: str) -> list[Folder]:
    """Return the checkpoints at `location`, newest first.

    It may be a checkpoint, a folder of them or a run's folder.
    """
    folder = Folder(location)
    try:
        names = folder.names()
    except Exception as error:  # each file system raises its own error types
        raise UsageError(f"{folder} cannot be read. Check the address and the credentials: {error!r}") from error
    if MANIFEST in names:
        return [folder]
    if "policy" in names:
        raise UsageError(f"{folder} has no {MANIFEST}, so its save never finished. Use an earlier checkpoint.")
    roots = [folder, folder / "checkpoints"]
    with suppress(FileNotFoundError, NotADirectoryError, KeyError, TypeError, yaml.YAMLError):
        if apart := yaml.safe_load(folder.read("config.yaml"))["trainer"]["checkpoint_dir"]:
            roots.append(Folder(apart))
    for root in roots:
        if found := newest_first(root):
            return found
    return []


def newest_first(root: Folder) -> list[Folder]:
    """Return the checkpoints directly under `root` by falling step, without those whose save was interrupted."""
    return [root / f"step_{step}" for step in reversed(steps_in(root)[0])]
