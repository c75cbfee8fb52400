"""Holds the training loop, with its sources, validation, metrics, saving and resuming."""
