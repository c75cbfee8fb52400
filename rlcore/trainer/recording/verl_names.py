"""With trainer.metric_names=verl, a step's metrics are also logged under the names that verl's dashboards use."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rlcore.contracts import Metrics
from rlcore.episodes import Episode, Group

_RL = {
    "actor/pg_loss": "loss",
    "actor/grad_norm": "grad_norm",
    "actor/lr": "lr",
    "actor/entropy": "entropy",
    "actor/pg_clipfrac": "clip_fraction",
    "critic/vf_loss": "critic/loss",
    "critic/vf_clipfrac": "critic/clip_fraction",
    "critic/vf_explained_var": "critic/explained_variance",
    "critic/values/mean": "critic/value",
    "critic/returns/mean": "critic/return",
    "response_length/clip_ratio": "response/truncated",
    "perf/total_num_tokens": "tokens/total",
    "perf/time_per_step": "time/step",
    "perf/mfu/actor": "perf/mfu",
    "perf/max_memory_allocated_gb": "memory/peak_gib",
    "timing_s/step": "time/step",
    "timing_s/gen": "time/generate",
    "timing_s/update_actor": "time/train",
    "timing_s/update_weights": "time/sync",
    "timing_s/testing": "time/val",
}
_SUPERVISED = {f"train/{name}": name for name in ("loss", "grad_norm", "lr")}
_SUPERVISED |= {"train/mfu": "perf/mfu", "train/global_tokens": "tokens/total"}


def aliases(step: int, metrics: Metrics, is_supervised: bool, kl_in: str) -> Metrics:
    """Return the metrics that have a counterpart in verl, under verl's names."""
    names = (
        _SUPERVISED
        if is_supervised
        else _RL | {"actor/kl_loss" if kl_in == "loss" else "actor/reward_kl_penalty": "kl"}
    )
    return {theirs: metrics[ours] for theirs, ours in names.items() if ours in metrics} | {"training/global_step": step}


def of_training(groups: Sequence[Group]) -> Metrics:
    """Return the mean, maximum and minimum of a batch's rewards and lengths, under verl's names."""
    episodes = [episode for group in groups for episode in group.episodes if episode.score.reward is not None]
    rewards = [episode.score.reward or 0.0 for episode in episodes]
    series: dict[str, Sequence[float]] = {
        "critic/score": rewards,
        "critic/rewards": rewards,
        "response_length": [sum(len(t.logprobs) for t in episode.trajectories) for episode in episodes],
        "prompt_length": [len(group.prompt.token_ids) for group in groups],
    }
    kinds = {"mean": fmean, "max": max, "min": min}
    return {f"{name}/{kind}": of(values) for name, values in series.items() if values for kind, of in kinds.items()}  # type: ignore[operator]


def of_validation(groups: Sequence[Group]) -> Metrics:
    """Return the mean reward and accuracy of each data source, as verl's val-core/ metrics."""
    found = defaultdict(list)
    for group in groups:
        if episodes := [episode for episode in group.episodes if episode.score.reward is not None]:
            series = {"reward": [e.score.reward or 0.0 for e in episodes], "acc": list(map(_accuracy, episodes))}
            for name, values in series.items():
                found[f"val-core/{group.prompt.data_source}/{name}/mean@{len(group.episodes)}"].append(fmean(values))
    return {name: fmean(values) for name, values in found.items()}


def _accuracy(episode: Episode) -> float:
    parts = episode.score.parts
    return next((parts[name] for name in parts if name.endswith("/acc")), episode.score.reward or 0.0)
