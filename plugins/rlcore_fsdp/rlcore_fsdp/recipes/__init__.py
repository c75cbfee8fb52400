"""Recipes for vision-language models, and their data."""
