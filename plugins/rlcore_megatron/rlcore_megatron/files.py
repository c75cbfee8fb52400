"""Opens a Hugging Face folder for Megatron. No tensor is read until its rows are asked for."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from rlcore import UsageError
from rlcore.config import ModelConfig
from rlcore.weights import (
    DTYPES,
    WEIGHT_FILES,
    Folder,
    StoredTensor,
    are_equal,
    model_folder,
    read_model,
    read_value_head,
)

_FP8 = torch.float8_e4m3fn
_SCALE = "_scale_inv"


@dataclass
class Files:
    """Holds a model's config and its stored tensors, sorted by what the engine does with them."""

    settings: ModelConfig
    config: Any  # This is transformers' config.
    tensors: dict[str, StoredTensor]
    predictors: dict[str, StoredTensor] = field(default_factory=dict)  # The multi-token prediction layers.
    unused: dict[str, StoredTensor] = field(default_factory=dict)  # RoPE frequencies, which older files hold.
    tied_copies: dict[str, str] = field(default_factory=dict)  # This becomes EngineState.copies.

    @classmethod
    def open(cls, settings: ModelConfig, value_head: bool) -> "Files":
        """Read the config and the tensors' headers. Block-wise FP8 weights are dequantised as they are read."""
        path = settings.path
        revision = settings.revision
        # Only a type that transformers lacks needs its own code, and only to describe the model.
        if PreTrainedConfig.get_config_dict(path, revision=revision)[0].get("model_type") in CONFIG_MAPPING:
            settings = replace(settings, trust_remote_code=False)
        config = AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=settings.trust_remote_code)
        tensors = read_model(Folder(model_folder(path, *WEIGHT_FILES, revision=revision)), DTYPES | {"F8_E4M3": _FP8})
        tensors = _dequantised(tensors, getattr(config, "quantization_config", None) or {}, path)
        unused = {name: tensors.pop(name) for name in list(tensors) if name.endswith("rotary_emb.inv_freq")}
        twins = [tensors.get(name) for name in ("lm_head.weight", "model.embed_tokens.weight")]
        if config.tie_word_embeddings and not value_head and twins[0] and twins[1]:
            config.tie_word_embeddings = are_equal(twins[0], twins[1])  # transformers unties them if they differ.
        if value_head or config.tie_word_embeddings:
            tensors.pop("lm_head.weight", None)
        files = cls(settings, config, read_value_head(path, config, revision) | tensors if value_head else tensors)
        files.unused = {name: replace(tensor, keeps_dtype=True) for name, tensor in unused.items()}
        if twins[0] and config.tie_word_embeddings:
            files.tied_copies = {"lm_head.weight": "model.embed_tokens.weight"}
        for name in list(tensors):
            if (match := re.match(r"model\.layers\.(\d+)\.", name)) and int(match[1]) in files.predictor_layers:
                tensor = files.tensors.pop(name)
                files.predictors[name] = replace(tensor, keeps_dtype=name.endswith("e_score_correction_bias"))
        return files

    @property
    def predictor_layers(self) -> range:
        """The layer numbers of the multi-token prediction layers, which follow the model's own."""
        first = self.config.num_hidden_layers
        return range(first, first + (getattr(self.config, "num_nextn_predict_layers", None) or 0))


def _dequantised(tensors: dict[str, StoredTensor], settings: dict[str, Any], path: str) -> dict[str, StoredTensor]:
    narrow = [name for name, tensor in tensors.items() if tensor.dtype == _FP8]
    block = settings.get("weight_block_size") or []
    if (narrow or settings) and not (settings.get("quant_method") == "fp8" and block):
        raise UsageError(f"model.path: {path} is quantised, and not as FP8 in blocks. Use its full weights.")
    for name in narrow:
        blocks = tuple(-(-size // step) for size, step in zip(tensors[name].shape, block, strict=False))
        if name + _SCALE not in tensors or tensors[name + _SCALE].shape != blocks:
            raise UsageError(f"model.path: {path} lacks {name}{_SCALE} of shape {blocks}. Fetch it again.")
        tensors[name] = _scaled(tensors[name], tensors.pop(name + _SCALE), *block)
    return tensors


def _scaled(weight: StoredTensor, scale: StoredTensor, height: int, width: int) -> StoredTensor:
    def rows(start: int, stop: int) -> Tensor:
        scales = scale.rows(start // height, -(-stop // height)).float()
        scales = scales[torch.arange(start, stop) // height - start // height]
        return weight.rows(start, stop).float() * scales.repeat_interleave(width, 1)[:, : weight.shape[1]]

    return StoredTensor(weight.shape, torch.float32, rows)
