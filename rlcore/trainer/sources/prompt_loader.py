"""A run's way through its training rows."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from rlcore.config import Config
from rlcore.contracts import Extent
from rlcore.episodes import Ids, Prompt
from rlcore.errors import UsageError


class PromptLoader:
    """Batches run on across an epoch's end, so only the last one of a run can be short."""

    def __init__(self, config: Config, prompts: Sequence[Prompt], targets: Iterable[Ids] = ()) -> None:
        self._sampler, self._size, self._drawn = config.components.sampler, config.data.train_batch_size, 0
        trainer, digest = config.trainer, hashlib.sha256()
        self._limit = math.inf if trainer.total_steps else trainer.total_epochs * len(prompts)
        for ids in itertools.chain((prompt.token_ids for prompt in prompts), targets):
            digest.update(ids.tobytes())
        steps = (trainer.total_steps or math.ceil(self._limit / self._size)) if prompts else 0
        self.extent = Extent(steps, len(prompts), self._size, f"{len(prompts)} rows, hash {digest.hexdigest()[:12]}")
        if prompts:
            self._sampler.start(prompts, trainer.seed)

    def draw(self, size: int | None = None) -> dict[int, int]:
        """A batch's rows, or `size` of them, keyed by their occurrence in the run."""
        count = size or min(self._size, self._limit - self._drawn)
        rows = dict(enumerate(map(int, self._sampler.draw(int(count) if count > 0 else self._size)), self._drawn))
        self._drawn += len(rows)
        return rows

    def state(self) -> Any:
        return {"drawn": self._drawn, "sampler": self._sampler.state()}

    def restore(self, state: Any) -> None:
        self._drawn = state["drawn"]
        self._sampler.restore(state["sampler"])


def require_files(config: Config, training: bool) -> None:
    key = "train_files" if training else "val_files"
    if getattr(config.data, key) is None:
        raise UsageError(f"data.{key} is required: a file, a folder, a hub name or a list of them.")
