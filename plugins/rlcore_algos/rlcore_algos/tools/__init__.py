"""Holds the shipped tools, and the base classes for tools of your own."""

from rlcore_algos.tools.functions import BaseTool, FunctionTool

__all__ = ["BaseTool", "FunctionTool"]
