"""Reads data files and turns their rows into prompts, demonstrations and preference pairs."""
