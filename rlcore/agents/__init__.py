"""From a prompt to an episode: the handles with which an agent samples."""

from rlcore.agents.conversation import Conversation, History
from rlcore.agents.policy import Policy
from rlcore.data.messages import row_tools

__all__ = ["Conversation", "History", "Policy", "row_tools"]
