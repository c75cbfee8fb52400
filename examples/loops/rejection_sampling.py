"""Iterated rejection sampling: sample many replies, fine-tune on the best of them, and repeat with the new weights.

python examples/loops/rejection_sampling.py OUT [key=value ...]
"""

import dataclasses
import random
import sys

import rlcore

SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward.function=gsm8k",
    "rollout.n=8",
    "rollout.max_new_tokens=32",
    "optim.lr=2e-5",
]
ROWS = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 20) for b in range(10)]
ROUNDS = 4
ROWS_PER_ROUND = 12
BATCH_SIZE = 4


def best_of(group: rlcore.Group) -> rlcore.Group | None:
    """Keep a group's best episode, or nothing if no episode has earned a reward."""
    best = max(group.episodes, key=lambda episode: episode.reward or 0)
    return dataclasses.replace(group, episodes=[best]) if best.reward else None


def main(out: str, overrides: list[str]) -> None:
    draw = random.Random(0)
    with rlcore.Session("grpo", [*SETTINGS, *overrides]) as session:
        for number in range(1, ROUNDS + 1):
            groups = session.sample(draw.sample(ROWS, ROWS_PER_ROUND))
            rewards = [episode.reward or 0 for group in groups for episode in group.episodes]
            kept = [best for best in map(best_of, groups) if best]

            # The sampled tokens are trained as they are, so no text is tokenised again.
            for start in range(0, len(kept), BATCH_SIZE):
                session.forward_backward(kept[start : start + BATCH_SIZE], loss="cross_entropy", advantage="constant")
                session.optim_step()
            print(f"round {number}: reward {sum(rewards) / len(rewards):.2f}, kept {len(kept)} of {len(groups)} rows")
        session.export(out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
