"""Turns images and videos into features, and says which tokens take them, and at which positions."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore import RunError
from rlcore.batches import to_device
from rlcore.config import ModelConfig
from rlcore.episodes import Media
from rlcore.model import Vision
from rlcore_fsdp.image_families import family_of
from rlcore_fsdp.layers import Layers
from rlcore_fsdp.packing import Ints
from rlcore_fsdp.ulysses import Ulysses

# A token's marks are its row among the features (or -1), its three positions, and its value of Tree.ahead.
FEATURE = 0
POSITIONS = slice(1, 4)
AHEAD = 4


@dataclass
class Item:
    """An item is an image or a video after the processor has run."""

    inputs: tuple[Tensor, ...]  # The arguments of the vision encoder.
    places: Ints  # The indices, among its tokens, of those that take a feature.
    positions: Ints  # [tokens, 3], counted from its first token.

    @property
    def ahead(self) -> Ints:
        """For each of `places`, how many more follow it without a gap."""
        runs = self.places - np.arange(len(self.places))
        return np.searchsorted(runs, runs, "right") - 1 - np.arange(len(runs))


@dataclass
class MediaInputs:
    """The language model takes these inputs for the images and videos in a row of tokens."""

    positions: Tensor  # [3, tokens]: time, height and width
    places: Tensor  # The indices of the tokens that take a feature.
    features: Tensor  # [places, hidden], widened by the DeepStack features that Qwen3-VL adds after its first layers.

    @classmethod
    def of(cls, marks: Ints, features: Tensor) -> "MediaInputs":
        """Select the positions and the features that the tokens' marks name."""
        places = np.flatnonzero(marks[:, FEATURE] >= 0)
        positions = to_device(marks[:, POSITIONS].T.copy(), features.device)
        rows = to_device(marks[places, FEATURE], features.device)
        taken = F.embedding(rows, features)  # Plain indexing has a nondeterministic backward pass.
        return cls(positions, to_device(places, features.device), taken)


def text_marks(positions: Ints) -> Ints:
    """Return the marks of text tokens, which take no feature and have the same position on all three axes."""
    return np.stack([np.full_like(positions, -1), positions, positions, positions, np.zeros_like(positions)], 1)


class Encoder:
    """Runs a vision-language model's processor and vision tower."""

    def __init__(self, model: Any, settings: ModelConfig, device: torch.device) -> None:
        self._device = device
        self._vision = Vision(settings, model.config)
        self.family = family_of(model)
        self.tower = getattr(model.model, self.family.tower_name)
        self.layers = Layers(self.tower)

    def mark(self, sequences: Sequence[np.ndarray], media: Sequence[Sequence[Media]]) -> tuple[list[Item], list[Ints]]:
        """Return the distinct items and each sequence's marks. Outside an item, even an image token counts as text."""
        first = {m.key: (m, ids[m.start : m.end]) for ids, own in zip(sequences, media, strict=True) for m in own}
        with ThreadPoolExecutor() as threads:
            items = dict(zip(first, threads.map(lambda pair: self._process(*pair), first.values()), strict=True))
        rows = dict(zip(items, np.cumsum([0, *(len(item.places) for item in items.values())]), strict=False))
        marked = [text_marks(np.arange(len(ids))) for ids in sequences]
        for marks, own in zip(marked, media, strict=True):
            positions = marks[:, POSITIONS]
            for each in own:
                item = items[each.key]
                marks[each.start + item.places, FEATURE] = rows[each.key] + np.arange(len(item.places))
                marks[each.start + item.places, AHEAD] = item.ahead
                positions[each.start : each.end] = positions[each.start, 0] + item.positions
                positions[each.end :] += item.positions[-1, 0] + 1 - each.length  # An item ends in a text token.
        return list(items.values()), marked

    def features(
        self,
        items: Sequence[Item],
        ulysses: Ulysses | None = None,
        recomputed: bool = False,
        all_reduce_max: Callable[[int], int] = int,
    ) -> Tensor:
        """Return the features of all items, concatenated.

        Under Ulysses, the ranks divide the items between them. `all_reduce_max` returns the largest count of any rank.
        """
        counts = np.array([len(item.places) for item in items], np.int64)
        owners = (counts.cumsum() - counts // 2 - 1) * ulysses.size // max(counts.sum(), 1) if ulysses else 0 * counts
        is_own = owners == (ulysses.rank if ulysses else 0)
        own = [item.inputs for item, taken in zip(items, is_own, strict=True) if taken]
        passes = [own] if own and self.family.encodes_together else [[inputs] for inputs in own]
        self.layers.recomputed = recomputed
        # Sharded ranks must run the encoder equally often, or FSDP's all-gathers would hang.
        idle_passes = max(all_reduce_max(len(passes)), 1) - len(passes)
        parts = [self._encode(each) for each in passes]
        parts += [self._encode([self.family.blank()])[:0] for _ in range(idle_passes)]
        features = torch.cat(parts)
        if len(features) != counts[is_own].sum():
            raise RunError(
                f"The encoder gives {len(features)} features for {counts[is_own].sum()} image tokens. Every role "
                "needs the policy's processor and model.processor_kwargs, and those must fit the model."
            )
        if not ulysses:
            return features
        places = to_device(np.flatnonzero(np.repeat(is_own, counts)), self._device)
        return ulysses.summed(features.new_zeros(counts.sum(), features.shape[1]).index_copy(0, places, features))

    def _process(self, media: Media, ids: np.ndarray) -> Item:
        try:
            processed = self._vision.tensors(media)
        except ValueError as error:
            raise RunError(f"A file has changed since the run read it: {error}") from None
        if len(ids) != media.length:
            raise RunError("A trained token lies inside an image's tokens. Train only on text.")
        config = self._vision.config
        takes_feature = ids == getattr(config, f"{media.kind}_token_id", config.image_token_id)
        positions = self.family.positions(ids, takes_feature, processed, media.kind)
        return Item(self.family.inputs(processed), np.flatnonzero(takes_feature), positions)

    def _encode(self, inputs: Sequence[tuple[Tensor, ...]]) -> Tensor:
        output = self.family.encode(*(to_device(torch.cat(each), self._device) for each in zip(*inputs, strict=True)))
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.cat([(x if isinstance(x, Tensor) else torch.cat(list(x))).flatten(0, -2) for x in levels], 1)
