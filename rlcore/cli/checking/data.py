"""Shows a run's rows as the model will get them."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlcore.episodes import Group, Prompt, Trajectory, shown_text
from rlcore.trainer.preparing import Prepared

Rows = Sequence[Prompt | Group]

_SHOWN = 700  # characters at each end of an example
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these characters


@dataclass(frozen=True)
class Shapes:
    """The sizes of a batch in which every episode uses all the tokens that it may."""

    longest: int
    prompt_tokens: int
    own_tokens: int  # of the episodes
    episodes: int


def describe_data(rows: Mapping[str, Rows], run: Prepared) -> Iterator[str]:
    """Yield each split's row count and lengths, and the first training row with its trained tokens marked."""
    for split, own in rows.items():
        if not own:
            continue
        figures = np.percentile([_length(row) for row in own], [50, 90, 99, 100], method="higher")
        lengths = ", ".join(f"{name} {n}" for name, n in zip(("median", "90%", "99%", "most"), figures, strict=True))
        dropped = run.config.components.source.dropped(split)  # type: ignore[attr-defined]
        kind = "prompt tokens" if isinstance(own[0], Prompt) else "tokens"
        yield f"{split}: {len(own):,} rows, {dropped:,} dropped; {kind}: {lengths}"
    if rows.get("train"):
        first = rows["train"][0]
        yield f"{(first if isinstance(first, Prompt) else first.prompt).origin}, with trained tokens «like this»:"
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], _marked(first, run))
        text = text if len(text) < 3 * _SHOWN else f"{text[:_SHOWN]}\n[...]\n{text[-_SHOWN:]}"
        yield from (f"  | {line}" for line in text.split("\n"))


def shapes_of(rows: Rows, run: Prepared) -> Shapes:
    """Return the sizes of a batch of rows of the mean length, for the estimate of memory."""
    config = run.config
    context = run.model.context_length
    lengths = [_length(row) for row in rows] or [1]
    size = config.data.train_batch_size
    mean = round(sum(lengths) / len(lengths))
    if rows and isinstance(rows[0], Group):
        return Shapes(max(lengths), 0, size * len(rows[0].episodes) * mean, size * len(rows[0].episodes))
    episodes = size * config.rollout.n
    new = config.rollout.max_new_tokens
    return Shapes(min(max(lengths) + new, context), size * mean, episodes * min(new, context - mean), episodes)


def _length(row: Prompt | Group) -> int:
    if isinstance(row, Prompt):
        return len(row.token_ids)
    return max(len(t) for episode in row.episodes for t in episode.trajectories)


def _marked(row: Prompt | Group, run: Prepared) -> str:
    tokenizer = run.model.tokenizer
    if isinstance(row, Prompt):
        return (
            shown_text(row.token_ids, row.media, tokenizer)
            + f"«up to {run.config.rollout.max_new_tokens} sampled tokens»"
        )
    trajectory: Trajectory = row.episodes[0].trajectories[-1]
    parts = []
    start = 0
    for is_trained, run_of in itertools.groupby(trajectory.trained):
        stop = start + len(list(run_of))
        text = shown_text(trajectory.token_ids[:stop], trajectory.media, tokenizer, start)
        parts.append(f"«{text}»" if is_trained else text)
        start = stop
    return "".join(parts)
