"""Settings for tiny runs that other processes can make: all files, no Python objects."""

import json
import random

from runs import SUPPORT

from rlcore.testing import tiny_model

PARTS = SUPPORT / "parts.py"


def grpo(folder, architecture="llama", **model):
    """Seven rows in batches of three, so that the third step crosses an epoch's end."""
    rows = [{"question": f"What is {'1 + ' * number}1?", "answer": number + 1} for number in range(7)]
    return _common(folder, architecture, rows, model) | {
        "reward.function": f"{SUPPORT}/rewards.py:odd_ids",
        "reward.workers": 0,
        "rollout.n": 3,
        "rollout.max_new_tokens": 12,
        "rollout.stop_token_ids": list(range(2, 40)),  # for episodes of unequal length
    }


def sft(folder, architecture="llama", **model):
    draw = random.Random(0)

    def message(role):
        return {"role": role, "content": "".join(draw.choices("abc ", k=draw.randrange(1, 60)))}

    rows = [{"messages": list(map(message, ["user", "assistant"] * (1 + number % 2)))} for number in range(7)]
    return _common(folder, architecture, rows, model)


def _common(folder, architecture, rows, model):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "model.path": str(tiny_model(folder / "base", architecture, **model)),
        "data.train_files": str(folder / "rows.jsonl"),
        "data.train_batch_size": 3,
        "optim.lr": 1e-3,
        "trainer.total_steps": 4,
        "trainer.save_freq": 0,
        "trainer.output_dir": str(folder / "run"),
    }
