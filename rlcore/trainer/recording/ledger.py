"""ledger.jsonl records once what became of each drawn prompt, however often the run was restarted."""

import json
from collections.abc import Sequence
from pathlib import Path

from rlcore.episodes import Group

LEDGER = "ledger.jsonl"


def enter(folder: Path, step: int, groups: Sequence[Group]) -> None:
    """Append a line for each group, which says whether it was trained on, was filtered out or failed."""
    lines = ({"step": step, "id": g.occurrence, "origin": g.prompt.origin, "outcome": _outcome(g)} for g in groups)
    with (folder / LEDGER).open("a") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines))


def rewind(folder: Path, step: int) -> None:
    """Cut off the steps after `step`, which will be run again, and any half line that a kill has left."""
    if (folder / LEDGER).exists():
        with (folder / LEDGER).open("r+b") as file:
            kept = 0
            while (line := file.readline()).endswith(b"\n") and json.loads(line)["step"] <= step:
                kept += len(line)
            file.truncate(kept)


def _outcome(group: Group) -> str:
    scored = [episode for episode in group.episodes if episode.score.reward is not None]
    if group.episodes and not any(t.trained.any() for episode in scored for t in episode.trajectories):
        return "failed"
    return "filtered" if group.dropped else "trained"
