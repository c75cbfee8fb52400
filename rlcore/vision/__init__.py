"""Images and videos: from a row's files to tokens, and to the tensors that a model takes."""

from rlcore.vision.processing import Vision
from rlcore.vision.serving import ServedImages
from rlcore.vision.towers import IMAGE_TYPES, auto_class, is_multimodal, language_tower, takes_media, tower_parameters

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
