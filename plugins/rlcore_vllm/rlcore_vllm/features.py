"""Serialises a request's media as vLLM's own tensors, since its processor would choose a video's frames again."""

import base64
from typing import Any

import msgpack
import numpy as np
import torch

from rlcore import Request
from rlcore.model import Vision

_RAW_BYTES = 3  # This is vLLM's msgpack extension code for raw tensor data.


def features_of(request: Request, vision: Vision, dtype: torch.dtype) -> dict[str, Any]:
    """Return the hashes, placeholders and processed tensors of a request to a Qwen-VL model."""
    features: dict[str, Any] = {"mm_hashes": {}, "mm_placeholders": {}, "kwargs_data": {}}
    for each in request.media:
        takes = request.token_ids[each.start : each.end] == getattr(vision.config, f"{each.kind}_token_id")
        places = np.flatnonzero(takes)
        placed: dict[str, Any] = {"offset": each.start + int(places[0]), "length": len(places)}
        # Timestamps stand between its frames.
        if each.kind == "video" and vision.config.model_type.startswith("qwen3"):
            placed = {"offset": each.start, "length": each.length, "is_embed": takes.tolist()}
        fields = {name: _field(name, values, dtype) for name, values in vision.tensors(each).items()}
        data = base64.b64encode(msgpack.packb(fields)).decode()
        for part, value in zip(features.values(), (each.key, placed, data), strict=True):
            part.setdefault(each.kind, []).append(value)
    return features


def _field(name: str, values: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
    field: tuple[str, dict[str, Any]]
    if name.startswith("pixel_values"):
        values = values.to(dtype)
        field = ("flat", {"slices": [[0, len(values), None]]})
    else:
        values = values[0]
        field = ("batched", {"keep_on_cpu": True})
    raw = msgpack.ExtType(_RAW_BYTES, values.flatten().view(torch.uint8).numpy().tobytes())
    return {"data": (str(values.dtype).removeprefix("torch."), list(values.shape), raw), "field": field}
