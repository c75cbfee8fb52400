"""GRPO as a loop of your own. It ends with the same weights as `rlcore run grpo sampler=sequential` on these rows.

python examples/loops/grpo.py OUT [key=value ...]
"""

import sys

import rlcore

SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.train_batch_size=8",
    "reward.function=gsm8k",
    "rollout.max_new_tokens=32",
    "optim.lr=1e-5",
    "trainer.total_steps=10",
]
ROWS = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 20) for b in range(10)]


def main(out: str, overrides: list[str]) -> None:
    with rlcore.Session("grpo", [*SETTINGS, *overrides]) as session:
        size = session.config.data.train_batch_size
        for step in range(session.config.trainer.total_steps):
            rows = [ROWS[index % len(ROWS)] for index in range(step * size, (step + 1) * size)]

            # Each row becomes a group of `rollout.n` episodes, which the recipe's reward has scored.
            groups = session.sample(rows)

            # The recipe's advantage and loss make the gradient. Nothing changes the weights before optim_step.
            metrics = session.forward_backward(groups)
            metrics |= session.optim_step()
            print(f"step {metrics['step']}: reward {metrics['reward/mean']:.2f}, grad_norm {metrics['grad_norm']:.2f}")
        session.export(out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
