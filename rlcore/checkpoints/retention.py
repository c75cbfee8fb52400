"""Removes the checkpoints that a run no longer needs."""

import logging
from contextlib import suppress

from rlcore.checkpoints.manifest import MANIFEST, UNFINISHED, Manifest, discard, steps_in
from rlcore.config.schema import TrainerConfig
from rlcore.errors import RunError, UsageError
from rlcore.weights.storage import Folder

log = logging.getLogger("rlcore")


def prune(root: Folder, trainer: TrainerConfig) -> None:
    """Remove all checkpoints but the newest, the milestones and the best. Call this only while no save is running."""
    committed, interrupted = steps_in(root)
    kept = set(committed[-(trainer.max_ckpt_to_keep or 0) :])
    kept |= {step for step in committed if trainer.keep_every and step % trainer.keep_every == 0}
    if trainer.keep_best and len(kept) < len(committed):
        scores = {step: score for step in committed if (score := _score(root / f"step_{step}")) is not None}
        if scores:
            kept.add(max(scores, key=scores.__getitem__))
    old = sorted({*committed, *interrupted} - kept)
    # A folder with neither a manifest nor a marker may be someone else's.
    ours = [step for step in old if step in interrupted or MANIFEST in (root / f"step_{step}").names()]
    remove_checkpoints(root, [f"step_{step}" for step in ours])


def remove_checkpoints(root: Folder, names: list[str]) -> None:
    """Delete the named checkpoints, and log one warning for those that cannot be deleted."""
    remaining: dict[str, str] = {}  # the cause, by the checkpoint's name
    for name in names:
        try:
            _remove(root, name)
        except RunError:  # another run has taken the folder
            raise
        except Exception as error:  # each file system raises its own error types
            remaining[name] = str(error)
    if remaining:
        name, cause = next(iter(remaining.items()))
        log.warning(
            "%d old checkpoint(s) in %s could not be deleted, from %s on: %s. The next save tries again.",
            len(remaining),
            root,
            name,
            cause,
        )


def _remove(root: Folder, name: str) -> None:
    folder = root / name
    if not folder.is_local and MANIFEST in folder.names():
        # A checkpoint whose manifest cannot be deleted has to stay whole.
        folder.move(MANIFEST, UNFINISHED)
        if MANIFEST in folder.names():
            raise PermissionError("the storage refuses deletes")
    discard(root, name)
    if not folder.is_local and folder.names():
        raise PermissionError("the storage refuses deletes")


def _score(folder: Folder) -> float | None:
    with suppress(UsageError):
        metrics = Manifest.read(folder).metrics
        return metrics.get("val/reward/mean", -metrics["val/loss"] if "val/loss" in metrics else None)
    return None
