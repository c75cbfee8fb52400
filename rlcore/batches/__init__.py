"""The flat layout in which an engine gets sequences, and the plan that splits them into micro-batches."""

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
