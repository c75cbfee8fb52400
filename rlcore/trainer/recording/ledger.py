"""ledger.jsonl: how each drawn prompt has ended, once, however often the run was restarted."""

import json
from collections.abc import Sequence
from pathlib import Path

from rlcore.episodes import Group

LEDGER = "ledger.jsonl"


def enter(folder: Path, step: int, groups: Sequence[Group]) -> None:
    lines = ({"step": step, "id": g.occurrence, "origin": g.prompt.origin, "outcome": _outcome(g)} for g in groups)
    with (folder / LEDGER).open("a") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines))


def rewind(folder: Path, step: int) -> None:
    """Later steps are about to be made again, and a kill may have left half a line."""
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
