"""Holds what a run measures, and what it writes to its folder beside the checkpoints."""
