"""Tools, which an agent offers to the model."""

from rlcore_algos.tools.functions import BaseTool, FunctionTool

__all__ = ["BaseTool", "FunctionTool"]
