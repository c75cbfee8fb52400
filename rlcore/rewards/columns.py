"""Works out which columns of the data a run's rewards read."""

from collections.abc import Sequence
from typing import Any

import xxhash

from rlcore.agents.selection import Agents
from rlcore.config import Config
from rlcore.contracts import AgentCapability, RewardCapability, supports
from rlcore.data.unused_columns import refuse_unused_columns
from rlcore.episodes import Prompt


def check_columns(prompts: Sequence[Prompt], config: Config, agents: Agents, reward: Any) -> None:
    """Refuse columns that nothing reads. Rows whose agent runs the user's code are exempt, since it may read any."""
    shown_only = [prompt for prompt in prompts if supports(agents.of(prompt), AgentCapability.PROMPT_ONLY)]
    data = config.data
    refuse_unused_columns(shown_only, data, {*_columns_read(reward), data.prompt_key or "", data.answer_key or ""})


def answers_digest(prompts: Sequence[Prompt], reward: Any) -> str:
    """Hash the answers and the columns that rewards read. The prompts' tokens have a digest of their own."""
    digest = xxhash.xxh3_64()
    columns = sorted(_columns_read(reward))
    for prompt in prompts:
        values = [prompt.answer, *(prompt.row.get(name) for name in columns)]
        digest.update(repr([value for value in map(_spelled, values) if value]).encode(errors="replace"))
    return digest.hexdigest()


def _columns_read(reward: Any) -> set[str]:
    return reward.columns_read() if supports(reward, RewardCapability.INPUTS) else set()


def _spelled(value: Any) -> str:
    """Write a value as text that is the same for every file format. Other objects, whose repr may vary, give ""."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return repr(sorted((str(key), _spelled(item)) for key, item in value.items() if item is not None))
    if isinstance(value, list | tuple):
        return repr(list(map(_spelled, value)))
    return str(value) if isinstance(value, str | int | float) else ""
