"""RL with a supervised loss in the same update, which keeps the policy near a set of demonstrations.

python examples/loops/rl_with_sft.py OUT [key=value ...]
"""

import random
import sys

import rlcore

SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward.function=gsm8k",
    "rollout.max_new_tokens=32",
    "optim.lr=1e-5",
    "trainer.total_steps=10",
]
SFT_WEIGHT = 0.1
PAIRS = [(a, b) for a in range(10, 20) for b in range(10)]


def question(a: int, b: int) -> dict:
    return {"question": f"What is {a} + {b}?", "answer": a + b}


def demonstration(a: int, b: int) -> dict:
    user = {"role": "user", "content": f"What is {a} + {b}?"}
    assistant = {"role": "assistant", "content": f"{a} + {b} = {a + b}\n#### {a + b}"}
    return {"messages": [user, assistant]}


def main(out: str, overrides: list[str]) -> None:
    draw = random.Random(0)
    with rlcore.Session("grpo", [*SETTINGS, *overrides]) as session:
        for _ in range(session.config.trainer.total_steps):
            groups = session.sample([question(*pair) for pair in draw.sample(PAIRS, 4)])
            rl = session.forward_backward(groups)

            # A second call adds to the gradient, so one update has both terms.
            shown = session.demonstrations([demonstration(*pair) for pair in draw.sample(PAIRS, 8)])
            sft = session.forward_backward(shown, loss="cross_entropy", advantage="constant", weight=SFT_WEIGHT)

            step = session.optim_step()["step"]
            print(f"step {step}: reward {rl['reward/mean']:.2f}, supervised loss {sft['loss']:.3f}")
        session.export(out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
