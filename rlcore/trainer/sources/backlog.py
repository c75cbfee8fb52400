"""The prompts that are drawn and not yet trained on, as a checkpoint keeps them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore.data.episode_files import pack_groups, unpack_groups
from rlcore.episodes import Group, Prompt, oldest_version

_SPLITS = ("train", "greedy")


@dataclass
class Draw:
    rows: dict[int, int]  # by occurrence
    is_observed: bool = False  # by the sampler
    finished: dict[str, dict[int, Group]] = field(default_factory=lambda: {split: {} for split in _SPLITS})


class Backlog:
    def __init__(self, sampling: str) -> None:
        """`sampling` describes how episodes are sampled. Stored ones that were sampled otherwise are played again."""
        self.draws: dict[int, list[Draw]] = defaultdict(list)  # by step; each after the first is a refill
        self._sampling = sampling

    def state(self) -> Any:
        draws = [
            {"step": step, "rows": list(draw.rows.items()), "is_observed": draw.is_observed}
            for step, own in self.draws.items()
            for draw in own
        ]
        return {"draws": draws, "sampling": self._sampling}

    def files(self) -> Callable[[], dict[str, bytes]]:
        """A group with a failure is left out, since the cause may be mended before the run goes on."""
        draws = [draw for own in self.draws.values() for draw in own]
        groups = {s: [g for draw in draws for g in draw.finished[s].values() if _is_sound(g)] for s in _SPLITS}
        return lambda: {f"{split}.parquet": pack_groups(own) for split, own in groups.items() if own}

    def restore(self, state: Any, files: Mapping[str, bytes], prompts: Sequence[Prompt], staleness: int) -> None:
        owners: dict[int, tuple[int, Draw]] = {}
        for each in state["draws"]:
            self.draws[each["step"]].append(draw := Draw(dict(each["rows"]), each["is_observed"]))
            owners |= dict.fromkeys(draw.rows, (each["step"], draw))
        for split in _SPLITS if state["sampling"] == self._sampling else ():
            for group in unpack_groups(files[name]) if (name := f"{split}.parquet") in files else ():
                step, draw = owners[group.occurrence]
                if oldest_version(group.episodes, step - 1) >= step - 1 - staleness:
                    prompt = prompts[draw.rows[group.occurrence]]
                    draw.finished[split][group.occurrence] = replace(group, prompt=prompt, step=step)


def _is_sound(group: Group) -> bool:
    return not any(episode.score.error for episode in group.episodes)
