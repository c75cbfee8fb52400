"""The native rollout samples from a transformers model inside the worker's own process."""
