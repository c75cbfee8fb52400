"""A run's folder, and the loggers and plugins that are told of its steps."""

import itertools
import json
import platform
import tempfile
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rlcore.config import Config
from rlcore.config.recipe import write_recipe
from rlcore.contracts import Metrics
from rlcore.episodes import Group
from rlcore.errors import UsageError
from rlcore.registry import Registry

_RUN_FILES = ("config.yaml", "metrics.jsonl", "samples")


def claim_folder(output_dir: str | None, name: str, training: bool) -> Path:
    """An empty place for a run's files. Nothing that an earlier run wrote is overwritten."""
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}-"
    folder = Path(output_dir or "runs").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = [folder / file for file in _RUN_FILES if (folder / file).exists()]
        if output_dir is None or (not training and (earlier or _has_trained(folder))):
            return _new_folder(folder, f"{name if training else 'eval'}-{stamp}")
        if _has_trained(folder):
            raise UsageError(f"{folder} already holds a run. Choose another trainer.output_dir, or remove it.")
        if earlier:  # of a run that failed before its first step, or only validated
            aside = _new_folder(folder, f"earlier-{stamp}")
            for path in earlier:
                path.rename(aside / path.name)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"trainer.output_dir: {folder} cannot be written to ({error}). Choose another.") from None
    return folder


class Recorder:
    def __init__(self, config: Config, registry: Registry, folder: Path, tokenizer: Any) -> None:
        self.config, self.registry, self.folder, self.tokenizer = config, registry, folder, tokenizer
        self.history: list[Metrics] = []

    def start(self, total_steps: int) -> None:
        versions = {"python": platform.python_version()}
        versions |= {name: version(name) for name in ("torch", "transformers")}
        versions |= {plugin.package: plugin.version for plugin in self.registry.plugins}
        (self.folder / "config.yaml").write_text(write_recipe(self.config, versions), encoding="utf-8")
        for logger in self.config.components.loggers:
            logger.start(self.config, self.folder, total_steps)
        self.registry.hooks.rlcore_run_started(config=self.config, folder=self.folder)

    def record(self, step: int, metrics: Metrics) -> None:
        self.history.append({"step": step, **metrics})
        for logger in self.config.components.loggers:
            logger.log(step, metrics)
        self.registry.hooks.rlcore_step_ended(step=step, metrics=dict(metrics))

    def keep_samples(self, split: str, step: int, groups: list[Group]) -> None:
        (self.folder / "samples").mkdir(exist_ok=True)
        lines = itertools.chain.from_iterable(self._samples(split, step, group) for group in groups)
        with (self.folder / "samples" / f"{split}_{step}.jsonl").open("w", encoding="utf-8") as file:
            for line in itertools.islice(lines, self.config.trainer.samples_per_step):
                print(json.dumps(line, ensure_ascii=False, default=str), file=file)

    def close(self, error: BaseException | None) -> None:
        for logger in self.config.components.loggers:
            logger.close()
        self.registry.hooks.rlcore_run_ended(error=error)

    def _samples(self, split: str, step: int, group: Group) -> list[dict[str, Any]]:
        prompt = self.tokenizer.decode(group.prompt.token_ids.tolist())
        return [
            {
                "step": step,
                "split": split,
                "origin": group.prompt.origin,
                "prompt": prompt,
                "response": episode.response,
                "answer": group.prompt.answer,
                "reward": episode.score.reward,
                "parts": episode.score.parts,
                "error": episode.score.error,
                "finish_reason": episode.finish_reason,
            }
            for episode in group.episodes
        ]


def _has_trained(folder: Path) -> bool:
    return (folder / "model").exists() or any(folder.glob("samples/train_*"))


def _new_folder(parent: Path, prefix: str) -> Path:
    for number in itertools.count(1):
        try:
            (parent / f"{prefix}{number}").mkdir()
        except FileExistsError:
            continue
        return parent / f"{prefix}{number}"
    raise AssertionError
