"""The backlog holds the prompts that are drawn but not yet trained on, in the form that a checkpoint keeps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore.data.episode_files import pack_groups, unpack_groups
from rlcore.episodes import Group, Prompt, oldest_version

_SPLITS = ("train", "greedy")


@dataclass
class Draw:
    """A draw is one set of rows from the sampler, with those of its groups that have finished."""

    rows: dict[int, int]  # by occurrence
    is_observed: bool = False  # the sampler has seen its groups
    finished: dict[str, dict[int, Group]] = field(default_factory=lambda: {split: {} for split in _SPLITS})


class Backlog:
    """Tracks the draws of coming steps, so that a resumed run neither skips nor repeats a prompt."""

    def __init__(self, sampling: str) -> None:
        """`sampling` describes how episodes are sampled. Stored episodes that were sampled otherwise are run again."""
        self.draws: dict[int, list[Draw]] = defaultdict(list)  # by step; a step's later draws are for dynamic sampling
        self._sampling = sampling

    def state(self) -> Any:
        """Return the drawn rows of each step as JSON data, without their episodes."""
        draws = [
            {"step": step, "rows": list(draw.rows.items()), "is_observed": draw.is_observed}
            for step, own in self.draws.items()
            for draw in own
        ]
        return {"draws": draws, "sampling": self._sampling}

    def files(self) -> Callable[[], dict[str, bytes]]:
        """Return a function that packs the finished groups as Parquet files.

        A group with a failure is left out, since the cause may be fixed before the run resumes.
        """
        draws = [draw for own in self.draws.values() for draw in own]
        groups = {s: [g for draw in draws for g in draw.finished[s].values() if _is_sound(g)] for s in _SPLITS}
        return lambda: {f"{split}.parquet": pack_groups(own) for split, own in groups.items() if own}

    def restore(self, state: Any, files: Mapping[str, bytes], prompts: Sequence[Prompt], staleness: int) -> None:
        """Rebuild the draws, and keep the stored groups that were sampled the same way and are not too stale."""
        owners: dict[int, tuple[int, Draw]] = {}
        for each in state["draws"]:
            draw = Draw(dict(each["rows"]), each["is_observed"])
            self.draws[each["step"]].append(draw)
            owners |= dict.fromkeys(draw.rows, (each["step"], draw))
        if state["sampling"] != self._sampling:
            return
        for split in _SPLITS:
            if f"{split}.parquet" not in files:
                continue
            for group in unpack_groups(files[f"{split}.parquet"]):
                step, draw = owners[group.occurrence]
                if oldest_version(group.episodes, step - 1) >= step - 1 - staleness:
                    prompt = prompts[draw.rows[group.occurrence]]
                    draw.finished[split][group.occurrence] = replace(group, prompt=prompt, step=step)


def _is_sound(group: Group) -> bool:
    return not any(episode.score.error for episode in group.episodes)
