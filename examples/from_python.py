"""Teaches a small model to be brief, with rows and a reward that are Python objects."""

import rlcore


def brevity(completions: list[str], **columns: object) -> list[float]:
    return [-len(text) / 100 for text in completions]


result = rlcore.run(
    "grpo",
    {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train_files": [{"question": f"What is {thing}?"} for thing in ("rain", "a cat", "music", "salt")],
        "data.train_batch_size": 2,
        "reward.function": brevity,
        "rollout.max_new_tokens": 24,
        "optim.lr": 2e-5,
        "trainer.total_steps": 8,
    },
)
print([round(line["reward/mean"], 2) for line in result.metrics], result.model_path)
