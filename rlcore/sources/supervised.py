"""The sources that read their episodes from the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlcore.config import Config
from rlcore.contracts import Extent, Workers
from rlcore.data.demonstrations import load_demonstrations
from rlcore.data.preferences import load_preferences
from rlcore.data.rows import Kept
from rlcore.data.splits import without_overlap
from rlcore.episodes import Group
from rlcore.model import Model
from rlcore.roles import EngineRole
from rlcore.sources.drawing import Drawing, require_files


@dataclass
class SupervisedSource:
    supports = frozenset({"demonstrations", "rows"})
    _load = staticmethod(load_demonstrations)

    def prepare(self, config: Config, model: Model, training: bool) -> Extent:
        require_files(config, training)
        self._train = self._load("train", config.data, model) if training else Kept()
        self._val = self._load("val", config.data, model) if config.data.val_files is not None else Kept()
        self._train = without_overlap(self._train, self._val, config.data)
        self._sampler = config.components.sampler
        texts = (t.token_ids for group in self._train for episode in group.episodes for t in episode.trajectories)
        self._drawing = Drawing(config, [group.prompt for group in self._train], texts)
        return self._drawing.extent

    def rows(self, split: str) -> Kept[Group]:
        return self._train if split == "train" else self._val

    def dropped(self, split: str) -> int:
        return self.rows(split).dropped

    async def start(self, policy: EngineRole | None, workers: Mapping[str, Workers]) -> None:
        pass

    async def next_batch(self, step: int) -> list[Group]:
        groups = [replace(self._train[row], step=step) for row in self._drawing.draw().values()]
        self._sampler.observe(groups)
        return groups

    async def publish(self, version: int) -> None:
        pass

    async def validate(self, step: int) -> list[Group]:
        return self._val

    def state(self) -> Any:
        return self._drawing.state()

    async def restore(self, state: Any) -> None:
        self._drawing.restore(state)

    async def close(self) -> None:
        pass


@dataclass
class PreferenceSource(SupervisedSource):
    supports = frozenset({"preferences", "rows"})
    _load = staticmethod(load_preferences)
