"""Finds the earlier run that a run resumes, or could resume, before any model is opened."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlcore.checkpoints.inputs import Inputs
from rlcore.checkpoints.locating import checkpoints_at, newest_first
from rlcore.checkpoints.manifest import Damaged, Manifest
from rlcore.config import Config
from rlcore.config.recipe import flat_settings
from rlcore.errors import UsageError
from rlcore.weights.storage import Folder

log = logging.getLogger("rlcore")

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_MOST_NEIGHBOURS = 200


@dataclass
class EarlierRun:
    """This is what a run must know of the checkpoint that it resumes. All fields are empty for a new run."""

    step: int = 0
    inputs: Inputs = field(default_factory=Inputs)
    homes: list[Path] = field(default_factory=list)  # the run's folder now, and the one that it had then
    start: Folder | None = None  # a checkpoint that gives only its weights to a new run

    @classmethod
    def find(cls, config: Config) -> "EarlierRun":
        """Read the newest checkpoint that the settings resume from. `Resumption` later reports any fault in it."""
        trainer = config.trainer
        home = Path(trainer.output_dir).expanduser() if trainer.output_dir else None
        candidates = []
        if trainer.resume_mode not in ("auto", "disable"):
            candidates = checkpoints_at(trainer.resume_mode)
        elif trainer.resume_mode == "auto" and (root := trainer.checkpoint_dir or (home and home / "checkpoints")):
            with suppress(Exception):  # each file system raises its own error types
                candidates = newest_first(Folder(root))
        for folder in candidates:
            with suppress(Damaged):
                manifest = Manifest.read(folder)
                if "extra" not in (config.checkpoint.load_contents or config.checkpoint.save_contents):
                    return cls(start=folder)
                homes = [each for each in (home, Path(manifest.config["trainer.output_dir"])) if each]
                return cls(manifest.step, Inputs.read(folder), homes)
        return cls()


def go_on_if_requeued(config: Config) -> None:
    """Point a job that a scheduler has restarted at the folder of the unfinished run with the same settings."""
    is_requeued = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    if not is_requeued or config.trainer.output_dir or config.trainer.resume_mode != "auto":
        return
    settings = json.loads(json.dumps(flat_settings(config)))
    keys = [key for key in settings if not key.startswith("launcher.") and key != "trainer.output_dir"]
    for home, manifest in _unfinished_neighbours(config):
        if all(manifest.config.get(key) == settings[key] for key in keys):
            config.trainer.output_dir = str(home)
            return


def unfinished_twin(config: Config, data: str) -> str | None:
    """Return a notice about the newest unfinished run nearby with the same model, rows and loss, or None."""
    settings = flat_settings(config)
    for home, manifest in _unfinished_neighbours(config):
        if manifest.data == data and all(manifest.config[key] == settings[key] for key in ("model.path", "loss.name")):
            return (
                f"This run starts at step 1. The run in {home} has the same model and rows, and is saved at step "
                f"{manifest.step} of {manifest.total_steps}. To go on from there, set trainer.output_dir={home}"
            )
    return None


def _unfinished_neighbours(config: Config) -> Iterator[tuple[Path, Manifest]]:
    """Yield the folder and newest manifest of each unfinished run beside this one, newest first."""
    given = config.trainer.output_dir
    parent = Path(given).expanduser().parent if given else Path("runs")
    found = []
    with suppress(OSError):
        found = sorted(parent.glob("*/config.yaml"), key=lambda file: -file.stat().st_mtime)
    for home in (file.parent for file in found[:_MOST_NEIGHBOURS]):
        with suppress(UsageError, OSError):
            if not (home / "model").exists() and (checkpoints := newest_first(Folder(home / "checkpoints"))):
                yield home, Manifest.read(checkpoints[0])
