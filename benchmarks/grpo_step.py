"""Times whole GRPO steps of `rlcore run` and of TRL (without vLLM), each in a process of its own.

    python benchmarks/grpo_step.py math long-prompt [--steps 4] [--without-trl] [--set key=value ...]

A figure is the median of the steps after the first, which pays for compiling.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from workloads import WORKLOADS, write_model, write_rows

HERE = Path(__file__).parent
PHASES = ("time/step", "time/generate", "time/train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--without-trl", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for rlcore")
    args = parser.parse_args()
    lines = ["workload     framework  step s  generate s  train s  first step s  tokens  peak GiB  speed-up"]
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.workloads:
            workload, folder = WORKLOADS[name], Path(scratch, name)
            model = write_model(workload.shape, Path(scratch, workload.shape["model_type"]))
            rows = [{"prompt": workload.prompt_length}] * workload.prompts * args.steps
            data = write_rows(workload.shape, rows, folder.with_suffix(".jsonl"))
            settings = {
                "model.path": model,
                "data.train_files": data,
                "data.train_batch_size": workload.prompts,
                "rollout.n": workload.samples,
                "rollout.max_new_tokens": workload.response_length,
                "reward.function": f"{HERE / 'workloads.py'}:odd_share",
                "trainer.save_freq": 0,
                "trainer.output_dir": folder / "rlcore",
            }
            commands = {
                "rlcore": ["-m", "rlcore", "run", "grpo", *(f"{k}={v}" for k, v in settings.items()), *args.set]
            }
            if not args.without_trl:
                commands["trl"] = [str(HERE / "trl_grpo.py"), name, str(model), str(data), str(folder / "trl")]
            runs = {framework: measure(command, folder / framework) for framework, command in commands.items()}
            baseline = runs.get("trl", runs["rlcore"])[0]
            for framework, (step, generate, train, first, tokens, peak) in runs.items():
                figures = f"{step:6.2f}  {generate:10.2f}  {train:7.2f}  {first:12.1f}  {tokens:6.0f}  {peak:8.1f}"
                lines.append(f"{name:<12} {framework:<9}  {figures}  {baseline / step:7.1f}x")
            print("\n".join(lines), flush=True)


def measure(command: list[str], folder: Path) -> list[float]:
    subprocess.run([sys.executable, *command], check=True)
    first, *steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    *times, tokens = (median(step[key] for step in steps) for key in (*PHASES, "tokens/generated"))
    return [*times, first["time/step"], tokens, steps[-1]["memory/peak_gib"]]


if __name__ == "__main__":
    main()
