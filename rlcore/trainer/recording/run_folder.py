"""Claims the places that a run writes to, so that nothing another run wrote is overwritten."""

import itertools
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Self

from rlcore.checkpoints.inputs import INPUTS
from rlcore.checkpoints.locking import locked
from rlcore.config import Config
from rlcore.errors import UsageError
from rlcore.weights.storage import Folder

_RUN_FILES = ("config.yaml", "metrics.jsonl", INPUTS, "ledger.jsonl", "samples", "episodes", "traces")
_TRACKERS_FILES = ("tensorboard", "wandb_run", "mlflow_run")


def checkpoints_of(config: Config, home: Path) -> Folder:
    """Return trainer.checkpoint_dir, or checkpoints/ in the run's folder if that is unset."""
    return Folder(config.trainer.checkpoint_dir or home / "checkpoints")


def refuse_finished_run(home: Path) -> None:
    """Raise UsageError if the folder holds a final model, which a new run would overwrite."""
    if (home / "model").exists():
        raise UsageError(f"{home} already holds a run. Choose another trainer.output_dir, or remove it.")


class RunFolder:
    """Creates and locks a run's folder. Entering it locks the folder of checkpoints too."""

    def __init__(self, config: Config, name: str, training: bool) -> None:
        trainer = config.trainer
        self._stack = ExitStack()
        self.path = Path(trainer.output_dir or "runs").expanduser()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if trainer.output_dir is None or (not training and any(self.path.iterdir())):
                self.path = self._new_folder(name if training else "eval")
            self._stack.enter_context(locked(Folder(self.path)))
        except OSError as error:
            raise UsageError(
                f"trainer.output_dir: {self.path} cannot be written to ({error}). Choose another."
            ) from None
        self.model = self.path / "model"
        self.checkpoints = checkpoints_of(config, self.path)
        self._is_apart = training and str(self.checkpoints) != str(Folder(self.path))

    def __enter__(self) -> Self:
        with self._stack:
            if self._is_apart:
                try:
                    self._stack.enter_context(locked(self.checkpoints))
                except UsageError:
                    raise
                except Exception as error:  # each file system raises its own error types
                    raise UsageError(
                        f"trainer.checkpoint_dir: {self.checkpoints} cannot be written to. Check the address and "
                        f"the credentials.\n{type(error).__name__}: {error}"
                    ) from error
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def make_room(self) -> None:
        """Set an earlier attempt's records aside, for a run that does not resume from this folder's checkpoints."""
        refuse_finished_run(self.path)
        self.set_aside(*(self.path / name for name in _RUN_FILES + _TRACKERS_FILES))

    def set_aside(self, *paths: Path) -> None:
        """Move those of the paths that exist into a new subfolder, named earlier- and the time."""
        if present := [path for path in paths if path.exists()]:
            aside = self._new_folder("earlier")
            for path in present:
                path.rename(aside / path.name)

    def _new_folder(self, name: str) -> Path:
        for number in itertools.count(1):
            folder = self.path / f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{number}"
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
        raise AssertionError
