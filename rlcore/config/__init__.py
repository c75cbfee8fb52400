"""A run's settings: a recipe and overrides, checked against dataclasses."""

from rlcore.config.compose import build_component, compose
from rlcore.config.options import Count, Fraction, NonNegative, Positive, Text, Whole
from rlcore.config.schema import Config, DataConfig, ModelConfig, OptimConfig

__all__ = [
    "Config",
    "Count",
    "DataConfig",
    "Fraction",
    "ModelConfig",
    "NonNegative",
    "OptimConfig",
    "Positive",
    "Text",
    "Whole",
    "build_component",
    "compose",
]
