"""Finds the towers of a multimodal model, and the transformers class that loads them all."""

from functools import cache
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

VIDEO_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "smolvlm")
IMAGE_TYPES = (*VIDEO_TYPES, "idefics3", "gemma3", "gemma4", "mistral3")


def auto_class(config: Any) -> Any:
    """Return the Auto class that loads the whole model.

    For some model types, AutoModelForCausalLM loads only the language tower.
    """
    causal, multimodal = _classes(config.__class__)
    names_text_class = causal != multimodal and causal in (config.architectures or ())
    if multimodal and not names_text_class:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def is_multimodal(config: Any) -> bool:
    """Return whether the model has vision or audio towers beside its language model."""
    is_text_alone = auto_class(config) is AutoModelForCausalLM and _classes(config.__class__)[1]
    return config.get_text_config() is not config and not is_text_alone


def takes_media(config: Any) -> bool:
    """Return whether rlcore supports images for this model. Any other multimodal model trains on text alone."""
    return config.model_type in IMAGE_TYPES and is_multimodal(config) and config.vision_config is not None


def language_tower(model: Any) -> Any:
    """Return the language model inside a multimodal model, or a text model itself."""
    return model.get_decoder() if is_multimodal(model.config) else model


def tower_parameters(model: Any) -> list[nn.Parameter]:
    """Return the parameters of the vision and audio towers, and of their projections into the language model."""
    text = nn.ModuleList([language_tower(model), model.get_input_embeddings(), model.get_output_embeddings()])
    own = set(text.parameters())
    return [parameter for parameter in model.parameters() if parameter not in own]


@cache
def _classes(kind: type) -> list[str | None]:
    """Return the names of the causal LM class and the image-text class for a config class."""
    mappings = AutoModelForCausalLM._model_mapping, AutoModelForImageTextToText._model_mapping
    return [mapping[kind].__name__ if kind in mapping else None for mapping in mappings]
