"""The estimate of `rlcore check` beside the measured peak of two steps, on a GPU.

python benchmarks/memory_estimate.py [--even] [0.6B 1.7B 8B-LoRA]

With --even, every episode has the same length.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import QWEN3_0_6B, QWEN3_8B, write_model, write_rows

MODELS = {
    "0.6B": (QWEN3_0_6B, []),
    "1.7B": (QWEN3_0_6B | {"hidden_size": 2048, "intermediate_size": 6144}, []),
    "8B-LoRA": (QWEN3_8B, ["model.lora_rank=16"]),
}


def measure(name: str, is_even: bool, folder: Path) -> None:
    shape, extra = MODELS[name]
    settings = [
        f"model.path={write_model(shape, folder / 'model')}",
        f"data.train_files={write_rows(shape, [{'prompt': 128}] * 64, folder / 'rows.jsonl')}",
        f"reward.function={Path(__file__).with_name('workloads.py')}:odd_share",
        f"trainer.output_dir={folder / 'run'}",
        f"rollout.stop_token_ids={list(range(0 if is_even else 400))}",  # about half the episodes then stop early
        *("rollout.max_new_tokens=256", "trainer.total_steps=2", "trainer.save_freq=0", *extra),
    ]
    rlcore = [sys.executable, "-m", "rlcore"]
    checked = subprocess.run([*rlcore, "check", "grpo", *settings], stdout=subprocess.PIPE, text=True).stdout
    subprocess.run([*rlcore, "run", "grpo", *settings], check=True)
    peak = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])["memory/peak_gib"]
    estimate = float(*re.findall(r"about ([\d.]+) of", checked))
    print(f"{name}: estimated {estimate:.1f} GiB, measured {peak:.1f}, {estimate / peak - 1:+.0%}", flush=True)


if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word != "--even"] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, "--even" in sys.argv, Path(scratch))
