"""Adds up what micro-batches report, and turns the sums into a step's means."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from rlcore.contracts import Metrics

AGGREGATED = "/aggregated"  # This suffix marks a total that is weighted as the loss is.


def add_totals(parts: Iterable[Metrics]) -> Metrics:
    """Sum each metric over the parts, or take its maximum if its name ends in "/max"."""
    totals: Metrics = {}
    for part in parts:
        for name, value in part.items():
            peak = name.endswith("/max")
            totals[name] = max(totals.get(name, value), value) if peak else totals.get(name, 0.0) + value
    return totals


def means_of(updates: Sequence[Metrics], tokens: int) -> Metrics:
    """Return a step's metrics from the totals of its updates, which together trained `tokens` tokens."""
    means: Metrics = {}
    for name, total in add_totals(updates).items():
        if name in ("loss", "grad_norm") or name.endswith(AGGREGATED):
            means[name.removesuffix(AGGREGATED)] = fmean(each[name] for each in updates if name in each)
        else:
            means[name] = total if name.endswith("/max") else total / tokens
    return means
