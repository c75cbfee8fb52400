"""Writes a run's config, metrics and samples, and tells loggers and plugins of its steps."""

import asyncio
import itertools
import json
import math
import platform
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from rlcore import ledger
from rlcore.config import Config
from rlcore.config.recipe import write_recipe
from rlcore.contracts import Metrics, supports
from rlcore.episodes import Group
from rlcore.registry import Registry
from rlcore.sources.episode_files import plain, write_episodes
from rlcore.stalls import note_progress


class Recorder:
    def __init__(self, config: Config, registry: Registry, folder: Path, tokenizer: Any, total_steps: int) -> None:
        self.config, self.registry, self.folder = config, registry, folder
        self._tokenizer, self._total_steps = tokenizer, total_steps
        self.history: list[Metrics] = []
        self.versions = {"python": platform.python_version()}
        self.versions |= {name: version(name) for name in ("torch", "transformers")}
        self.versions |= {plugin.package: plugin.version for plugin in registry.plugins}

    def __enter__(self) -> Self:
        (self.folder / "config.yaml").write_text(write_recipe(self.config, self.versions), encoding="utf-8")
        with ExitStack() as stack:
            for logger in self.config.components.loggers:
                logger.start(self.config, self.folder, self._total_steps)
                stack.callback(logger.close)
            self.registry.hooks.rlcore_run_started(config=self.config, folder=self.folder)
            self._loggers = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._loggers.close()
        self.registry.hooks.rlcore_run_ended(error=error)

    def record(self, step: int, metrics: Metrics) -> None:
        self.history.append({"step": step, **metrics})
        for logger in self.config.components.loggers:
            logger.log(step, metrics)
        self.registry.hooks.rlcore_step_ended(step=step, metrics=dict(metrics))
        note_progress()

    async def up_to(self, step: int) -> tuple[bytes, Metrics]:
        """metrics.jsonl as far as that step, and its last line. Waits for a validation that is still running."""
        while not self.history or self.history[-1]["step"] < step:
            await asyncio.sleep(0.02)
        count = sum(line["step"] <= step for line in self.history)
        lines = (self.folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
        return b"".join(lines[:count]), self.history[count - 1]

    def rewind(self, lines: str) -> None:
        """To a checkpoint's metrics.jsonl. The steps after it are about to be made again."""
        (self.folder / "metrics.jsonl").write_text(lines)
        parsed = map(json.loads, lines.splitlines())
        self.history = [{name: math.nan if value is None else value for name, value in line.items()} for line in parsed]
        ledger.rewind(self.folder, int(self.history[-1]["step"]))

    def keep(self, split: str, step: int, groups: list[Group]) -> None:
        (self.folder / "samples").mkdir(exist_ok=True)
        lines = itertools.chain.from_iterable(self._samples(split, step, group) for group in groups)
        with (self.folder / "samples" / f"{split}_{step}.jsonl").open("w", encoding="utf-8", errors="replace") as file:
            for line in itertools.islice(lines, self.config.trainer.samples_per_step):
                print(json.dumps(line, ensure_ascii=False, default=plain), file=file)
        if split == "train" and supports(self.config.components.source, "staleness"):
            ledger.enter(self.folder, step, groups)
        if split == "train" and self.config.trainer.save_episodes:
            write_episodes(self.folder / "episodes", step, [g for g in groups if not g.dropped], self._tokenizer)

    def _samples(self, split: str, step: int, group: Group) -> list[dict[str, Any]]:
        prompt = self._tokenizer.decode(group.prompt.token_ids.tolist())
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
            | ({"messages": episode.messages} if episode.messages else {})
            for episode in group.episodes
        ]
