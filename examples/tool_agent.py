"""Trains a chat model to look up a number that only a tool knows: python examples/tool_agent.py MODEL"""

import random
import sys

import rlcore


def stock(item: str, *, counts: dict[str, int]) -> int:
    """Tells how many of an item are in stock.

    Args:
        item: Its name, in the plural.
    """
    return counts[item]


def row(item: str, count: int) -> dict[str, object]:
    hidden = {"stock": {"create_kwargs": {"counts": {item: count}}}}
    return {"question": f"How many {item} are in stock?", "answer": count, "tools_kwargs": hidden}


result = rlcore.run(
    "grpo",
    {
        "model.path": sys.argv[1],
        "data.train_files": [row(item, random.Random(item).randrange(100)) for item in ("nails", "pens", "cups")],
        "data.system_prompt": "Give your final answer as a number alone.",
        "data.train_batch_size": 3,
        "agent": {"name": "tool", "tools": [stock], "max_turns": 3},
        "reward.function": "exact",
        "rollout.max_new_tokens": 256,
        "trainer.total_steps": 4,
    },
)
print([(line["reward/mean"], line["agent/tool_calls"]) for line in result.metrics])
