"""Checkpoints on disk: their formats, manifests and retention, and their export."""

from rlcore.checkpoints.dcp_index import Index

__all__ = ["Index"]
