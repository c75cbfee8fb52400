"""Trajectories as a TensorDict without padding. Each of its parts is flat, in the order of the sequences:

sequences  length, trained (a count), prefix (leading tokens common to its group), group, temperature
tokens     ids, trained (a mask)
trained    what is known of each trained token: sampler_logprobs, kept (a count), advantages, ...
kept       ids: those that top-k and top-p kept, token after token; absent if sampling kept all
"""

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.episodes import Group, Trajectory
from rlcore.errors import RunError


def collate(groups: Sequence[Group]) -> TensorDict:
    rows = [(i, g, t) for i, g in enumerate(groups) for episode in g.episodes for t in episode.trajectories]
    trajectories = [trajectory for *_, trajectory in rows]
    counts = [int(np.count_nonzero(t.trained)) for t in trajectories]
    if not all(len(t) and not t.trained[0] for t in trajectories):
        raise RunError("A trajectory must begin with an untrained token, since nothing predicts the first.")
    parts = {
        "sequences": {
            "length": torch.tensor([len(t) for t in trajectories]),
            "trained": torch.tensor(counts),
            "prefix": torch.tensor([_prefix(group, t) for _, group, t in rows]),
            "group": torch.tensor([index for index, *_ in rows]),
            "temperature": torch.tensor([float(group.temperature) for _, group, _ in rows]),
        },
        "tokens": {
            "ids": _join([t.token_ids for t in trajectories]),
            "trained": _join([t.trained for t in trajectories]),
        },
        "trained": {},
    }
    if _covers([len(t.logprobs) for t in trajectories], counts, "log-probabilities"):
        parts["trained"]["sampler_logprobs"] = _join([t.logprobs for t in trajectories])
    if _covers([len(t.kept_ids) for t in trajectories], counts, "kept ids"):
        kept = [ids for t in trajectories for ids in t.kept_ids]
        parts["trained"]["kept"] = torch.tensor([len(ids) for ids in kept])
        parts["kept"] = {"ids": _join(kept)}
    sizes = {name: len(next(iter(part.values()))) if part else sum(counts) for name, part in parts.items()}
    return TensorDict({name: TensorDict(part, [sizes[name]]) for name, part in parts.items()})


def select(batch: TensorDict, sequences: Sequence[int]) -> TensorDict:
    """The batch of the given sequences, in the given order."""
    return split(batch, [sequences])[0]


def split(batch: TensorDict, selections: Sequence[Sequence[int]]) -> list[TensorDict]:
    """One batch for each selection of sequences."""
    rows = batch["sequences"]
    bounds = {"tokens": _bounds(rows["length"]), "trained": _bounds(rows["trained"])}
    if "kept" in batch:
        bounds["kept"] = _bounds(batch["trained", "kept"])[bounds["trained"]]
    batches = []
    for selection in selections:
        index = np.asarray(selection, np.int64)
        parts = {"sequences": rows[torch.from_numpy(index)]}
        for name, edges in bounds.items():
            spans = list(zip(edges[index].tolist(), edges[index + 1].tolist(), strict=True))
            columns = {key: torch.cat([c[:0], *(c[a:b] for a, b in spans)]) for key, c in batch[name].items()}
            parts[name] = TensorDict(columns, [sum(b - a for a, b in spans)])
        batches.append(TensorDict(parts))
    return batches


def reorder(batch: TensorDict, order: Sequence[int], values: TensorDict) -> TensorDict:
    """Per-token `values` of the sequences in `order`, put back in the batch's own order."""
    counts = batch["sequences", "trained"][list(order)].tolist()
    places = np.argsort(order).tolist()
    columns = {key: column.split(counts) for key, column in values.items()}
    return TensorDict({key: torch.cat([c[i] for i in places]) for key, c in columns.items()}, values.batch_size)


def per_token(batch: TensorDict, values: Tensor) -> Tensor:
    """Repeats a value per sequence for each of that sequence's trained tokens."""
    return torch.from_numpy(np.repeat(values.numpy(), batch["sequences", "trained"].numpy()))


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _join(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def _bounds(counts: Tensor) -> np.ndarray:
    return np.concatenate([[0], counts.numpy().cumsum()])


def _prefix(group: Group, trajectory: Trajectory) -> int:
    prompt = group.prompt.token_ids
    return len(prompt) if np.array_equal(trajectory.token_ids[: len(prompt)], prompt) else 0


def _covers(present: list[int], trained: list[int], what: str) -> bool:
    if any(present) and present != trained:
        raise RunError(f"Only some trained tokens have {what}. Add sampled tokens with policy.generate alone.")
    return any(present)
