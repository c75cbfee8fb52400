"""Opens a Hugging Face folder for Megatron. No tensor is read until its rows are asked for."""

import copy
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from rlcore.config import ModelConfig
from rlcore.model import auto_class
from rlcore.weights import (
    WEIGHT_FILES,
    Folder,
    StoredTensor,
    are_equal,
    model_folder,
    read_model,
    read_value_head,
)

LANGUAGE_MODEL = "model.language_model."  # A multimodal model has this prefix where a text model has "model.".
VISION_TOWER = "model.visual."


@dataclass
class Files:
    """Holds a model's config and its stored tensors, sorted by what the engine does with them."""

    settings: ModelConfig
    config: Any  # This is transformers' config of the language model.
    tensors: dict[str, StoredTensor]
    predictors: dict[str, StoredTensor] = field(default_factory=dict)  # The multi-token prediction layers.
    unused: dict[str, StoredTensor] = field(default_factory=dict)  # Qwen's `mtp.*`, and old files' RoPE frequencies.
    tied_copies: dict[str, str] = field(default_factory=dict)  # This becomes EngineState.copies.
    tower: dict[str, StoredTensor] = field(default_factory=dict)  # The vision tower, which is never run.
    outer_config: Any = None  # This is transformers' config of the whole model.
    prefix: str = "model."  # The language model's tensors have it.

    @classmethod
    def open(cls, settings: ModelConfig, value_head: bool) -> "Files":
        """Read the config and the tensors' headers. Quantised weights are dequantised as they are read."""
        path = settings.path
        revision = settings.revision
        # Only a type that transformers lacks needs its own code, and only to describe the model.
        if PreTrainedConfig.get_config_dict(path, revision=revision)[0].get("model_type") in CONFIG_MAPPING:
            settings = replace(settings, trust_remote_code=False)
        outer = AutoConfig.from_pretrained(path, revision=revision, trust_remote_code=settings.trust_remote_code)
        folder = Folder(model_folder(path, *WEIGHT_FILES, "config.json", revision=revision))
        tensors = _keeping_fp32(read_model(folder))
        files = cls(settings, language_config(outer), tensors, outer_config=outer)
        if any(name.startswith(LANGUAGE_MODEL) for name in tensors):
            files.prefix = LANGUAGE_MODEL
        files._set_aside()
        files._tie(value_head)
        if value_head:
            files.tensors = read_value_head(path, outer, revision) | files.tensors
        return files

    def named(self, name: str) -> str:
        """Return the name that these files have for a tensor of a text-only model."""
        return re.sub(r"^model\.", self.prefix, name)

    def _set_aside(self) -> None:
        tensors = self.tensors
        for name in list(tensors):
            if name.startswith("mtp.") or name.endswith("rotary_emb.inv_freq"):
                self.unused[name] = replace(tensors.pop(name), keeps_dtype=True)
            elif name.startswith(VISION_TOWER):
                self.tower[name] = tensors.pop(name)
            elif (match := re.match(r"model\.layers\.(\d+)\.", name)) and int(match[1]) in self.predictor_layers:
                is_wide = tensors[name].keeps_dtype or name.endswith("e_score_correction_bias")
                self.predictors[name] = replace(tensors.pop(name), keeps_dtype=is_wide)

    def _tie(self, value_head: bool) -> None:
        config = self.config
        embedding = self.named("model.embed_tokens.weight")
        head = self.tensors.get("lm_head.weight")
        if config.tie_word_embeddings and not value_head and head and embedding in self.tensors:
            # transformers unties them if they differ.
            config.tie_word_embeddings = are_equal(head, self.tensors[embedding])
        if value_head or config.tie_word_embeddings:
            self.tensors.pop("lm_head.weight", None)
        if head and config.tie_word_embeddings:
            self.tied_copies = {"lm_head.weight": embedding}

    @property
    def predictor_layers(self) -> range:
        """The layer numbers of the multi-token prediction layers, which follow the model's own."""
        first = self.config.num_hidden_layers
        return range(first, first + (getattr(self.config, "num_nextn_predict_layers", None) or 0))


def language_config(config: Any) -> Any:
    """Return the language model's config. In a multimodal model, the outer one says whether the embedding is tied."""
    if config.get_text_config() is config:
        return config
    text = copy.copy(config.get_text_config())
    if auto_class(config) is not AutoModelForCausalLM:
        text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    return text


def _keeping_fp32(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Mark the fp32 tensors of a model that is otherwise narrower, such as A_log, to be saved in fp32 again."""
    plain = {name: tensor for name, tensor in tensors.items() if not tensor.is_dequantised}
    matrices = [tensor for tensor in plain.values() if len(tensor.shape) > 1]
    if not matrices or max(matrices, key=lambda tensor: math.prod(tensor.shape)).dtype.itemsize >= 4:
        return tensors
    return tensors | {name: replace(t, keeps_dtype=t.dtype == torch.float32) for name, t in plain.items()}
