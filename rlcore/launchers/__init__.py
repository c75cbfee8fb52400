"""Launchers start the worker processes that hold the models, and call functions in them."""
