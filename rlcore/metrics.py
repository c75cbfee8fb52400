"""What a step reports about its episodes and its time."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rlcore.contracts import Metrics
from rlcore.episodes import Group


class Stopwatch:
    def __init__(self) -> None:
        self.metrics: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.metrics[f"time/{phase}"] = time.perf_counter() - began


def episode_metrics(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.score.reward for episode in episodes if episode.score.reward is not None]
    lengths = [sum(len(t.logprobs) for t in episode.trajectories) for episode in episodes]
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in episode.score.parts.items():
            parts[name].append(value)
    metrics = {f"reward/{name}/mean": float(np.mean(values)) for name, values in parts.items()}
    if rewards:
        metrics |= {"reward/mean": float(np.mean(rewards)), "reward/std": float(np.std(rewards))}
    return metrics | {
        "reward/failed": len(episodes) - len(rewards),
        "tokens/generated": sum(lengths),
        "response/length": float(np.mean(lengths)),
        "response/truncated": float(np.mean([episode.finish_reason == "length" for episode in episodes])),
    }
