"""A random model learns a task with `sft` and improves with `grpo`. TRL's GRPO starts from the same weights.

    python benchmarks/from_scratch.py [--without-trl]

The task is the running sums of some digits, modulo ten. The demonstrations skip two sevens in three, so only rewards
can teach the whole rule. Accuracy is that of each step's samples, whose prompts are new.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from workloads import QWEN3_0_6B, write_model

_SIZES = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
SHAPE = QWEN3_0_6B | _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
DIGITS, SFT_STEPS, SFT_ROWS = 12, 200, 64
STEPS, PROMPTS, SAMPLES, LR = 60, 32, 8, 1e-4


def rows(count: int, skipped: float, column: str) -> list[dict[str, str]]:
    draw, made = random.Random(column), []
    for _ in range(count):
        digits = draw.choices(range(10), k=DIGITS)
        sums = itertools.accumulate(0 if digit == 7 and draw.random() < skipped else digit for digit in digits)
        prompt, answer = "".join(f" w{digit}" for digit in digits), "".join(f" w{total % 10}" for total in sums)
        made.append({"prompt": f"{prompt} w10", column: answer})
    return made


def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(given.split() == wanted.split()) for given, wanted in zip(completions, answer, strict=True)]


def train(folder: Path, with_trl: bool) -> None:
    import rlcore

    common = {"trainer.save_freq": 0, "trainer.logger": []}
    sft = {
        "model.path": write_model(SHAPE, folder / "random"),
        "data.train_files": rows(SFT_STEPS * SFT_ROWS, 2 / 3, "completion"),
        "data.train_batch_size": SFT_ROWS,
        "optim.lr": 3e-3,
        "trainer.output_dir": folder / "sft",
    }
    taught = rlcore.run("sft", common | sft)
    print(f"sft: the loss goes from {taught.metrics[0]['loss']:.3f} to {taught.metrics[-1]['loss']:.3f}")
    grpo = {
        "model.path": taught.model_path,
        "data.train_files": rows(STEPS * PROMPTS, 0, "answer"),
        "data.train_batch_size": PROMPTS,
        "rollout.n": SAMPLES,
        "rollout.max_new_tokens": DIGITS + 1,
        "reward.function": correct,
        "optim.lr": LR,
        "trainer.output_dir": folder / "rlcore",
    }
    rlcore.run("grpo", common | grpo)
    report(folder / "rlcore")
    if with_trl:
        script = Path(__file__).with_name("trl_from_scratch.py")
        subprocess.run([sys.executable, script, str(taught.model_path), folder / "trl"], check=True)
        report(folder / "trl")


def report(folder: Path) -> None:
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for count in (1, *range(10, len(steps) + 1, 10)):
        seconds = sum(step["time/step"] for step in steps[:count])
        print(f"{folder.name:<7} step {count:3}  {seconds:6.1f} s  {steps[count - 1]['reward/mean']:4.0%}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch), "--without-trl" not in sys.argv)
