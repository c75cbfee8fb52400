"""Seconds and memory of the light commands, and of `rlcore check` as the rows grow.

python benchmarks/start_up.py [ROWS ...]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = "a train leaves the station with 12 coaches and each of them has 48 seats so how many are there in all".split()  # noqa: SIM905


def measure(name: str, *arguments: str) -> None:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "rlcore", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = time.perf_counter() - began
    print(f"{name}: {seconds:.2f} s ({usage.ru_utime + usage.ru_stime:.2f} of CPU), {usage.ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    measure("--help", "--help")
    measure("plugins", "plugins")
    for count in map(int, sys.argv[1:] or [1000, 100_000, 1_000_000]):
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "rows.jsonl").open("w") as file:
            for number in range(count):
                print(json.dumps({"question": " ".join(random.choices(WORDS, k=45)), "answer": number}), file=file)
            file.flush()
            model = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
            keys = f"data.train_files={file.name}", "reward.function=gsm8k", "trainer.max_ckpt_to_keep=1"
            measure(f"check, {count:,} rows", "check", "grpo", model, *keys)
