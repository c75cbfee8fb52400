"""Works out which weights `rlcore eval` scores, and with which settings."""

from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoints.inputs import Inputs
from rlcore.checkpoints.locating import checkpoints_at
from rlcore.checkpoints.starting import INITIAL
from rlcore.config import Config
from rlcore.contracts import SourceCapability, supports
from rlcore.errors import UsageError
from rlcore.weights.storage import Folder


@dataclass(frozen=True)
class EvalTarget:
    recipe: str | Path
    weights: Path | None = None  # a run, its model/ or one of its checkpoints, whose settings `recipe` holds

    @classmethod
    def of(cls, given: str | Path, is_shipped: bool) -> "EvalTarget":
        """`given` is a recipe, a run, a checkpoint, a run's model/, or the config.yaml of one of those."""
        path = Path(given).expanduser()
        if path.is_file():
            has_trained = path.name == "config.yaml" and _has_trained(path.parent)
            return cls(given, path.parent if has_trained else None)
        if is_shipped or not path.is_dir():
            return cls(given)
        for folder in (path, path.resolve().parent):
            if (folder / "config.yaml").is_file():
                return cls(folder / "config.yaml", path)
        raise UsageError(
            f"{path} has no config.yaml, so it is no run. Give a recipe, as in `rlcore eval grpo model.path={path}`."
        )

    def apply(self, config: Config) -> None:
        """The config names the model that the run started from, which is not the one to score."""
        trainer = config.trainer
        weights = str(self.weights) if self.weights and "model.path" not in config.given else None
        is_given = not self.weights or "trainer.resume_mode" in config.given
        if is_given and trainer.resume_mode not in ("auto", "disable"):
            weights = trainer.resume_mode
        trainer.resume_mode = "auto"
        if self.weights and "trainer.output_dir" not in config.given:
            is_run = (self.weights / "config.yaml").exists() and not (self.weights / "manifest.json").exists()
            trainer.output_dir = str(self.weights) if is_run else trainer.output_dir
        if weights is None:
            return
        if supports(config.components.source, SourceCapability.PREFERENCES) and "reference.path" not in config.given:
            _keep_reference(config, Path(self.recipe).parent if self.weights else Path(weights))
        config.model.path = weights
        config.model.revision = None
        config.model.lora_rank = 0  # an adapter is merged


def _has_trained(folder: Path) -> bool:
    metrics = folder / "metrics.jsonl"
    has_steps = metrics.is_file() and b'"grad_norm"' in metrics.read_bytes()
    return has_steps or (folder / "model").is_dir() or bool(checkpoints_at(str(folder)))


def _keep_reference(config: Config, home: Path) -> None:
    """The loss of preferences compares the model with the reference that it was trained against."""
    role = "reference" if config.reference.path else "policy"
    if (home / INITIAL / role).is_dir():
        config.reference.path, config.reference.revision = str(home / INITIAL / role), None
    elif origin := Inputs.read(Folder(home)).models.get(role):
        config.reference.path, config.reference.revision = origin.source, origin.revision
    elif role == "policy":
        config.reference.path, config.reference.revision = config.model.path, config.model.revision
