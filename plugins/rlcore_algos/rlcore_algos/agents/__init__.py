"""Holds the multi-turn agents: tool use, environments and users' OpenAI clients."""
