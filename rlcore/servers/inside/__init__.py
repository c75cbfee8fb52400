"""Modules that are loaded inside servers, from this folder and without rlcore."""
