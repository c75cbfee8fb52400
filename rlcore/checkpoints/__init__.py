"""Handles checkpoints on disk: their formats, manifests, retention and export."""

from rlcore.checkpoints.dcp_index import Index

__all__ = ["Index"]
