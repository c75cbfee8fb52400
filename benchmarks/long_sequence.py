"""Time and memory of supervised steps on one sequence of 32,768 tokens, at Qwen3-0.6B's shape, on a GPU.

python benchmarks/long_sequence.py
"""

import tempfile
from pathlib import Path

from workloads import QWEN3_0_6B, write_model, write_rows

import rlcore


def measure(folder: Path, tokens: int = 32768) -> None:
    rows = [{"prompt": 128, "completion": tokens - 128 - 1}] * 2  # the end token follows
    settings = {
        "model.path": write_model(QWEN3_0_6B, folder / "model"),
        "data.train_files": write_rows(QWEN3_0_6B, rows, folder / "rows.jsonl"),
        "data.train_batch_size": 1,
        "engine.activation_checkpointing": True,
        "trainer.save_freq": 0,
        "trainer.output_dir": folder / "run",
    }
    last = rlcore.run("sft", settings).metrics[-1]
    print(f"{last['tokens/total']} tokens: {last['time/step']:.2f} s, {last['memory/peak_gib']:.1f} GiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
