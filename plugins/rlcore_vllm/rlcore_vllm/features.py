"""A request's media as tensors in vLLM's own form. Its processor would choose a video's frames anew."""

import base64
from typing import Any

import msgpack
import numpy as np
import torch

from rlcore import Request
from rlcore.model import Vision

_RAW_BYTES = 3  # vLLM's number for that extension of msgpack


def features_of(request: Request, vision: Vision, dtype: torch.dtype) -> dict[str, Any]:
    """For the Qwen-VL family."""
    features: dict[str, Any] = {"mm_hashes": {}, "mm_placeholders": {}, "kwargs_data": {}}
    for each in request.media:
        takes = request.token_ids[each.start : each.end] == getattr(vision.config, f"{each.kind}_token_id")
        places = np.flatnonzero(takes)
        placed: dict[str, Any] = {"offset": each.start + int(places[0]), "length": len(places)}
        if each.kind == "video" and vision.config.model_type.startswith("qwen3"):  # times stand between its frames
            placed = {"offset": each.start, "length": each.length, "is_embed": takes.tolist()}
        fields = {name: _field(name, values, dtype) for name, values in vision.tensors(each).items()}
        data = base64.b64encode(msgpack.packb(fields)).decode()
        for part, value in zip(features.values(), (each.key, placed, data), strict=True):
            part.setdefault(each.kind, []).append(value)
    return features


def _field(name: str, values: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
    field: tuple[str, dict[str, Any]]
    if name.startswith("pixel_values"):
        values, field = values.to(dtype), ("flat", {"slices": [[0, len(values), None]]})
    else:
        values, field = values[0], ("batched", {"keep_on_cpu": True})
    raw = msgpack.ExtType(_RAW_BYTES, values.flatten().view(torch.uint8).numpy().tobytes())
    return {"data": (str(values.dtype).removeprefix("torch."), list(values.shape), raw), "field": field}
