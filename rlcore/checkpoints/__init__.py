"""Saving, resuming and exporting. docs/checkpoints.md specifies the files."""
