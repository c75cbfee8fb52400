"""Holds the recipes for vision-language models, and their data."""
