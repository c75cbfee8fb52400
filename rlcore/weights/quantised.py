"""Tells how a model's files are quantised, and gives their tensors in full precision or refuses them.

A `config` here is the content of a config.json.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch

from rlcore.errors import UsageError
from rlcore.weights.dequantising import Malformed, bitsandbytes_4bit, block_fp8, mxfp4
from rlcore.weights.storage import Folder
from rlcore.weights.tensor_files import StoredTensor, read_tensors

_KEY = "quantization_config"
_BLOCK_FP8 = "block-wise FP8"
_MXFP4 = "MXFP4"
_BNB_4BIT = "bitsandbytes 4-bit"
_NAMES = {"mxfp4": _MXFP4, "gptq": "GPTQ", "awq": "AWQ"}
_REMEDY = f"Use the model's full-precision weights, or files in {_BLOCK_FP8}, {_MXFP4} or {_BNB_4BIT}."
# Only quantised files have tensors of these names.
_PARTS = re.compile(r"(_scale_inv|_proj_blocks|_proj_scales|\.weight\.(nested_)?(absmax|quant_map)|\.qweight)$")
# These types have Conv1D layers, whose weights transformers transposes for bitsandbytes.
_CONV1D_TYPES = ("gpt2", "gpt-sw3", "openai-gpt")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


def quantisation_of(config: Mapping[str, Any]) -> str:
    """Return the name of the quantisation that a config states, or an empty string if it states none."""
    settings = _settings(config)
    if not settings:
        return ""
    method = settings.get("quant_method")
    if settings.get("load_in_4bit"):
        return _BNB_4BIT
    if settings.get("load_in_8bit"):
        return "bitsandbytes 8-bit"
    if method != "fp8":
        return _NAMES.get(method or "", method or "an unnamed format")
    if settings.get("expert_dtype", config.get("expert_dtype")) == "fp4":
        return "FP8 with FP4 experts"
    return _BLOCK_FP8 if len(settings.get("weight_block_size") or ()) == 2 else "per-tensor FP8"


def require_dequantisable(config: Mapping[str, Any], origin: Folder | str) -> None:
    """Raise UsageError if the config states a quantisation that rlcore cannot dequantise."""
    name = quantisation_of(config)
    if name not in ("", _BLOCK_FP8, _MXFP4, _BNB_4BIT):
        raise UsageError(f"{origin} is quantised as {name}, which rlcore cannot load. {_REMEDY}")


def without_quantisation(config: bytes) -> bytes:
    """Return the config.json of the dequantised model. That of a full-precision model is returned unchanged."""
    parsed = json.loads(config)
    if not _settings(parsed):
        return config
    for part in (parsed, parsed.get("text_config") or {}):
        part.pop(_KEY, None)
    return json.dumps(parsed, indent=2).encode()


def read_model(folder: Folder) -> dict[str, StoredTensor]:
    """Return the tensors of a Hugging Face model or adapter. Quantised ones are dequantised as they are read."""
    config = read_config(folder)
    return dequantised(read_tensors(folder), config, folder)


def read_config(folder: Folder) -> dict[str, Any]:
    """Return a folder's config, which is empty if it has none. Refuse a quantisation that cannot be loaded."""
    try:
        config = json.loads(folder.read("config.json")) if "config.json" in folder.names() else {}
    except ValueError as error:
        raise UsageError(f"{folder}/config.json is not JSON. Fetch or save it again: {error}") from None
    require_dequantisable(config, folder)
    return config


def dequantised(
    stored: Mapping[str, StoredTensor], config: Mapping[str, Any], origin: Folder | str
) -> dict[str, StoredTensor]:
    """Return lazy tensors with the names and shapes of the full-precision model, and without any scales."""
    name = quantisation_of(config)
    tensors = dict(stored)
    try:
        if name == _BLOCK_FP8:
            block_fp8(tensors, _settings(config)["weight_block_size"])
        elif name == _MXFP4:
            mxfp4(tensors)
        elif name == _BNB_4BIT:
            has_conv1d = config.get("model_type") in _CONV1D_TYPES
            bitsandbytes_4bit(tensors, lambda key: has_conv1d and bool(_CONV1D.search(key)))
        # Such a tensor could have its layer's shape, and would then load as wrong numbers.
        left = next((key for key, tensor in tensors.items() if _is_quantised(key, tensor)), None)
        if left and name:
            raise Malformed(f"{left} lacks the other tensors of that format")
    except Malformed as error:
        raise UsageError(
            f"{origin} is quantised as {name}, but {error}. Fetch it again, or use the model's full-precision weights."
        ) from None
    if left:
        raise UsageError(f"{origin} is quantised, as {left} shows, but its config.json has no {_KEY}. {_REMEDY}")
    return tensors


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get(_KEY) or (config.get("text_config") or {}).get(_KEY) or {}


def _is_quantised(name: str, tensor: StoredTensor) -> bool:
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool
    return bool(_PARTS.search(name)) or (is_narrow and (tensor.dtype.is_floating_point or name.endswith(".weight")))
