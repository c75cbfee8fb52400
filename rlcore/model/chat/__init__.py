"""What a chat template does with reasoning and tools, and how a reply in its format is read."""
