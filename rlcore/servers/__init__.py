"""This package is the common base of rollouts that run in inference servers, such as vLLM and SGLang."""

from rlcore.servers.client import Client
from rlcore.servers.rollout import MAX_KEPT_IDS, ServerRollout

__all__ = ["MAX_KEPT_IDS", "Client", "ServerRollout"]
