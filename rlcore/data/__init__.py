"""From files to prompts."""
