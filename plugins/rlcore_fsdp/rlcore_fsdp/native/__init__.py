"""The embedded rollout."""
