"""Rewards that are Python functions."""
