"""Images and videos: from a row's files to tokens, and to the tensors that a model takes."""

from rlcore.vision.processing import Vision, auto_class, takes_media
from rlcore.vision.serving import ServedImages

__all__ = ["ServedImages", "Vision", "auto_class", "takes_media"]
