"""Supervised tokens a second of `rlcore run sft`, and of TRL's SFTTrainer with packing.

    python benchmarks/sft_speed.py [--trl-packs N ...] [--set key=value ...]

Both train one epoch on the same rows, at about the same tokens a step. A figure leaves the first two steps out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from workloads import QWEN3_0_6B, write_model, write_rows

ROWS_PER_STEP, STEPS, LONGEST = 128, 8, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trl-packs", nargs="*", default=["2", "4"], help="micro-batch sizes to try for TRL")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for rlcore")
    args = parser.parse_args()
    lengths = (
        np.random.default_rng(0).lognormal(np.log(400), 0.7, ROWS_PER_STEP * STEPS).clip(16, LONGEST - 1).astype(int)
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_model(QWEN3_0_6B, folder / "model")
        data = write_rows(
            QWEN3_0_6B, [{"prompt": n // 4, "completion": n - n // 4} for n in lengths], folder / "rows.jsonl"
        )
        settings = [f"model.path={model}", f"data.train_files={data}", f"data.train_batch_size={ROWS_PER_STEP}"]
        settings += ["trainer.save_freq=0", f"trainer.output_dir={folder / 'rlcore'}", *args.set]
        commands = {"rlcore": ["-m", "rlcore", "run", "sft", *settings]}
        for packs in args.trl_packs:
            commands[f"trl-{packs}"] = [
                Path(__file__).with_name("trl_sft.py"),
                model,
                data,
                folder / f"trl-{packs}",
                packs,
            ]
        report = []
        for framework, command in commands.items():
            subprocess.run([sys.executable, *command], check=True)
            steps = [json.loads(line) for line in (folder / framework / "metrics.jsonl").read_text().splitlines()][2:]
            speed = sum(step["tokens/total"] for step in steps) / sum(step["time/step"] for step in steps)
            report.append(f"{framework:<8}{speed:8.0f} tokens/s  {steps[-1]['memory/peak_gib']:5.1f} GiB")
    print("\n".join(report))


if __name__ == "__main__":
    main()
