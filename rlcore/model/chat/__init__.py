"""Learns how a chat template handles reasoning and tools, and parses replies in its format."""
