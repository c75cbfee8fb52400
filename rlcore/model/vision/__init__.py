"""Turns a row's images and videos into tokens, and into the tensors that a model takes."""

from rlcore.model.vision.processing import Vision
from rlcore.model.vision.serving import ServedImages
from rlcore.model.vision.towers import (
    IMAGE_TYPES,
    auto_class,
    is_multimodal,
    language_tower,
    takes_media,
    tower_parameters,
)

__all__ = [
    "IMAGE_TYPES",
    "ServedImages",
    "Vision",
    "auto_class",
    "is_multimodal",
    "language_tower",
    "takes_media",
    "tower_parameters",
]
