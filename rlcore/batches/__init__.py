"""Splits sequences into micro-batches, and lays those out flat for an engine."""

from rlcore.batches.rows import (
    Row,
    collate,
    columns_of,
    media_of,
    per_token,
    rows_of,
    set_column,
    set_experts,
    targets_of,
    to_device,
)

__all__ = [
    "Row",
    "collate",
    "columns_of",
    "media_of",
    "per_token",
    "rows_of",
    "set_column",
    "set_experts",
    "targets_of",
    "to_device",
]
