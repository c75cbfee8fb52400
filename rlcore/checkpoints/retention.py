"""Removes the checkpoints that a run no longer needs."""

from contextlib import suppress

from rlcore.checkpoints.manifest import MANIFEST, Manifest, discard, steps_in
from rlcore.config.schema import TrainerConfig
from rlcore.errors import UsageError
from rlcore.storage import Folder


def prune(root: Folder, trainer: TrainerConfig) -> None:
    """Called only after a commit, while no save is under way."""
    committed, interrupted = steps_in(root)
    kept = set(committed[-(trainer.max_ckpt_to_keep or 0) :])
    kept |= {step for step in committed if trainer.keep_every and step % trainer.keep_every == 0}
    if trainer.keep_best and len(kept) < len(committed):
        scores = {step: score for step in committed if (score := _score(root / f"step_{step}")) is not None}
        kept |= {max(scores, key=scores.__getitem__)} if scores else set()
    for step in sorted({*committed, *interrupted} - kept):
        if step in interrupted or MANIFEST in (root / f"step_{step}").names():  # else it may be someone else's
            discard(root, f"step_{step}")


def _score(folder: Folder) -> float | None:
    with suppress(UsageError):
        metrics = Manifest.read(folder).metrics
        return -metrics["val/loss"] if "val/loss" in metrics else metrics.get("val/reward/mean")
    return None
