"""Finds installed plugins, and imports the classes and functions that a run names."""

from rlcore.registry.plugins import Registry

__all__ = ["Registry"]
