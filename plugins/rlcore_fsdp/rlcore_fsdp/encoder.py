"""Turns images and videos into features, and says which tokens take them, and at which positions."""

from collections.abc import Sequence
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
from rlcore.vision import Vision
from rlcore_fsdp.layers import Layers
from rlcore_fsdp.packing import Ints
from rlcore_fsdp.towers import QWEN, vision_tower
from rlcore_fsdp.ulysses import Ulysses


@dataclass
class Item:
    """An image or a video, processed."""

    pixels: Tensor  # patches, or else tiles
    extent: Tensor  # their grid, or else their masks
    places: Ints  # among its tokens, of those that take a feature
    positions: Ints  # [tokens, 3], from its start


@dataclass
class MediaInputs:
    """For a row of tokens."""

    positions: Tensor  # [3, tokens]: time, height and width
    places: Tensor  # of the tokens that take a feature
    features: Tensor  # [places, hidden], and beside that what Qwen3-VL adds after each of its first layers

    @classmethod
    def of(cls, marks: Ints, features: Tensor) -> "MediaInputs":
        places = np.flatnonzero(marks[:, 0] >= 0)
        positions, rows = (to_device(each.copy(), features.device) for each in (marks[:, 1:].T, marks[places, 0]))
        taken = F.embedding(rows, features)  # indexing adds in no fixed order
        return cls(positions, to_device(places, features.device), taken)


def text_marks(positions: Ints) -> Ints:
    """Marks are [tokens, 4]: a token's row among the features or -1, and its three positions."""
    return np.stack([np.full_like(positions, -1), positions, positions, positions], 1)


class Encoder:
    def __init__(self, model: Any, settings: ModelConfig, device: torch.device) -> None:
        self._model, self._device, self._vision = model.model, device, Vision(settings, model.config)
        self.config, self.has_grid = model.config.vision_config, model.config.model_type in QWEN
        self.tower = vision_tower(model)
        self.layers = Layers(self.tower)
        self.patches_per_token = (self.config.spatial_merge_size if self.has_grid else model.config.scale_factor) ** 2

    def mark(self, sequences: Sequence[np.ndarray], media: Sequence[Sequence[Media]]) -> tuple[list[Item], list[Ints]]:
        """The distinct items, and each sequence's marks. Outside an item, even an image token is text."""
        first = {m.key: (m, ids[m.start : m.end]) for ids, own in zip(sequences, media, strict=True) for m in own}
        with ThreadPoolExecutor() as threads:
            items = dict(zip(first, threads.map(lambda pair: self._process(*pair), first.values()), strict=True))
        rows = dict(zip(items, np.cumsum([0, *(len(item.places) for item in items.values())]), strict=False))
        marked = [text_marks(np.arange(len(ids))) for ids in sequences]
        for marks, own in zip(marked, media, strict=True):
            for each in own:
                item = items[each.key]
                marks[each.start + item.places, 0] = rows[each.key] + np.arange(len(item.places))
                marks[each.start : each.end, 1:] = marks[each.start, 1] + item.positions
                marks[each.end :, 1:] += item.positions[-1, 0] + 1 - each.length  # it ends in a token of text
        return list(items.values()), marked

    def features(self, items: Sequence[Item], ulysses: Ulysses | None = None, recomputed: bool = False) -> Tensor:
        """Of all items, from exactly one pass through the encoder, as sharded ranks need. Under Ulysses they share."""
        counts = np.array([len(item.places) for item in items], np.int64)
        owners = (counts.cumsum() - counts // 2 - 1) * ulysses.size // max(counts.sum(), 1) if ulysses else 0 * counts
        is_own = owners == (ulysses.rank if ulysses else 0)
        own = [item for item, taken in zip(items, is_own, strict=True) if taken]
        self.layers.recomputed = recomputed
        features = self._encode(own) if own else self._encode([self._blank()])[:0]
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
            tensors, config = self._vision.tensors(media), self._model.config
        except ValueError as error:
            raise RunError(f"A file has changed since the run read it: {error}") from None
        pixels = tensors.pop("pixel_values_videos" if "pixel_values_videos" in tensors else "pixel_values")
        takes = ids == getattr(config, f"{media.kind}_token_id", config.image_token_id)
        if not self.has_grid:
            positions = text_marks(np.arange(len(ids)))[:, 1:]
            return Item(pixels[0], tensors["pixel_attention_mask"][0], np.flatnonzero(takes), positions)
        grid = tensors[f"{media.kind}_grid_thw"]
        if len(ids) != media.length or takes.sum() * self.patches_per_token != grid.prod():
            raise RunError(
                f"{takes.sum()} tokens stand for {int(grid.prod())} patches. Every role, and every stored episode, "
                "needs the policy's processor and model.processor_kwargs."
            )
        kinds = torch.from_numpy(takes * (1 if media.kind == "image" else 2))[None]
        found, _ = self._model.get_rope_index(torch.tensor(ids)[None].long(), mm_token_type_ids=kinds, **tensors)
        return Item(pixels, grid, np.flatnonzero(takes), found[:, 0].T.numpy())

    def _encode(self, items: Sequence[Item]) -> Tensor:
        pixels = to_device(torch.cat([item.pixels for item in items]), self._device)
        extents = to_device(torch.cat([item.extent for item in items]), self._device)
        inputs = (pixels, extents) if self.has_grid else (pixels[None], extents[None])
        output = self._model.get_image_features(*inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.cat([(x if isinstance(x, Tensor) else torch.cat(list(x))).flatten(0, -2) for x in levels], 1)

    def _blank(self) -> Item:
        """The smallest input."""
        side, patch, none = round(self.patches_per_token**0.5), self.config.patch_size, np.zeros(0, np.int64)
        if self.has_grid:
            pixels = torch.ones(side**2, 3 * self.config.temporal_patch_size * patch**2)
            return Item(pixels, torch.tensor([[1, side, side]]), none, none)
        pixels = torch.ones(1, 3, side * patch, side * patch)
        return Item(pixels, pixels[:, 0].bool(), none, none)
