"""The handles with which an agent samples from the policy and turns a prompt into an episode."""

from rlcore.agents.conversation import Conversation, History
from rlcore.agents.policy import Policy
from rlcore.data.messages import row_tools

__all__ = ["Conversation", "History", "Policy", "row_tools"]
