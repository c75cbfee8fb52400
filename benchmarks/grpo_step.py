"""Times whole GRPO steps of `rlcore run` and of TRL (without vLLM), each in a process of its own.

    python benchmarks/grpo_step.py math long-prompt [--steps 4] [--trl SETTING ... | --without-trl] [--set key=value]

A figure is the median of the steps after the first. `launch` runs from the command to the end of that first step,
and for the first workload the compiler's caches are empty, unless --keep-caches is given. `computed` counts the
prompts' tokens that did not come from the prefix cache. The speed-up is against TRL's fastest setting.

TRL's settings:
  plain                      transformers' `generate`, with a KV cache that grows
  static-cache               a static KV cache and compiled decoding
  continuous-batching        transformers' continuous batching, in CUDA graphs on a GPU
  continuous-batching-eager  the same without CUDA graphs
  SETTING+liger              one of those with Liger's kernels, which need a GPU and `pip install liger-kernel`
  fastest+liger              the fastest of the settings before it, with Liger's kernels
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timed_run import TimedRun, run_steps
from trl_settings import DEFAULT_SETTINGS, FASTEST_WITH_LIGER, SETTINGS, ranked, try_settings
from workloads import WORKLOADS, write_model, write_repeating_model, write_rows

HERE = Path(__file__).parent
COLUMNS = {  # Each has this many decimals.
    "time/step": 2,
    "time/generate": 2,
    "time/train": 2,
    "tokens/generated": 0,
    "computed": 0,
    "perf/mfu": 2,
    "memory/peak_gib": 2,
    "logprob_gap/mean": 4,
}
LABEL_WIDTH = 52


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4)
    trl = parser.add_mutually_exclusive_group()
    defaults = "default: " + " ".join(DEFAULT_SETTINGS)
    trl.add_argument("--trl", nargs="+", choices=SETTINGS, default=DEFAULT_SETTINGS, metavar="SETTING", help=defaults)
    trl.add_argument("--without-trl", action="store_true")
    parser.add_argument("--trl-timeout", type=float, default=600, metavar="SECONDS", help="for each setting's process")
    parser.add_argument("--keep-caches", action="store_true", help="use what earlier runs have compiled")
    parser.add_argument("--relaunch", action="store_true", help="time rlcore's launch again, with warm compiler caches")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for rlcore")
    parser.add_argument("--memory-share", type=float, help="of the GPU, to which torch's allocator is limited")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, because the first step only warms up.")
    if args.trl[0] == FASTEST_WITH_LIGER:
        parser.error(f"{FASTEST_WITH_LIGER} chooses among the settings before it. Name at least one first.")
    return args


def main() -> None:
    args = parse_arguments()
    # Continuous batching would otherwise try to download an attention kernel.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if args.memory_share:
        os.environ["PYTORCH_ALLOC_CONF"] = f"per_process_memory_fraction:{args.memory_share}"
    lines = [" " * LABEL_WIDTH + "".join(f"{name:>17}" for name in (*COLUMNS, "launch"))]
    with tempfile.TemporaryDirectory() as scratch:
        if not args.keep_caches:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor", TRITON_CACHE_DIR=f"{scratch}/triton")
        for name in args.workloads:
            for line in compare(name, args, Path(scratch, name)):
                lines.append(line)
                print("", *lines, sep="\n", flush=True)  # the whole table, since the runs' own output comes between


def compare(name: str, args: argparse.Namespace, folder: Path) -> Iterator[str]:
    """Run one workload, and yield each line of the table as soon as it is known."""
    settings = prepare(name, args.steps, folder)

    def run_rlcore(out: Path, steps: int) -> TimedRun:
        run = run_steps([*rlcore_arguments(settings, out), *args.set], out, steps)
        if run.failure:
            sys.exit(f"{name}: rlcore {run.failure}")
        for step in run.steps:
            if "rollout/prompt_tokens" in step:
                step["computed"] = step["rollout/prompt_tokens"] - step.get("rollout/cached_tokens", 0)
        return run

    def run_trl(setting: str) -> TimedRun:
        out = folder / f"trl-{setting}"
        return run_steps(trl_arguments(name, setting, settings, out), out, args.steps, args.trl_timeout)

    ours = run_rlcore(folder / "rlcore", args.steps)
    yield table_line(f"{name:<16}rlcore", ours)
    if args.relaunch:
        launch = run_rlcore(folder / "relaunch", 1).launch
        yield f"{name:<16}rlcore's launch takes {launch:.2f} s with warm compiler caches."
    if args.without_trl or not WORKLOADS[name].runs_on_trl:
        return
    runs = {}
    for setting, run in try_settings(args.trl, run_trl):
        runs[setting] = run
        yield table_line(f"{name:<16}trl {setting}", run)
    if order := ranked(runs):
        speed_up = runs[order[0]].figure("time/step") / ours.figure("time/step")
        yield f"{name:<16}rlcore's speed-up is {speed_up:.2f}x, against TRL's fastest setting, {order[0]}."
    else:
        yield f"{name:<16}There is no speed-up to give, because none of TRL's settings finished."


def rlcore_arguments(settings: dict[str, Any], out: Path) -> list[Any]:
    """Return Python's arguments for an rlcore run with the settings from `prepare`."""
    keys = [f"{key}={value}" for key, value in (settings | {"trainer.output_dir": out}).items()]
    return ["-m", "rlcore", "run", "grpo", *keys]


def trl_arguments(name: str, trl_setting: str, settings: dict[str, Any], out: Path) -> list[Any]:
    """Return Python's arguments for a TRL run on the same model and rows."""
    return [HERE / "trl_grpo.py", name, trl_setting, settings["model.path"], settings["data.train_files"], out]


def table_line(label: str, run: TimedRun) -> str:
    line = label.ljust(LABEL_WIDTH)
    if run.failure:
        times = "".join(f" (step {number}: {step['time/step']:.2f} s)" for number, step in enumerate(run.steps, 1))
        return line + run.failure + times
    line += "".join(f"{run.figure(key):17.{decimals}f}" for key, decimals in COLUMNS.items()) + f"{run.launch:17.2f}"
    # In either case, the figures understate what compiled decoding can do.
    if run.steps[-1].get("compiled_graphs") != run.steps[0].get("compiled_graphs"):
        line += "  (compiled again after step 1)"
    if run.steps[-1].get("cuda_graph_skips"):
        line += "  (torch skipped CUDA graphs)"
    return line


def prepare(name: str, steps: int, folder: Path) -> dict[str, Any]:
    """Writes the model and the rows, and returns rlcore's settings."""
    workload = WORKLOADS[name]
    rows = [{"prompt": workload.prompt_length}] * workload.prompts * steps
    if workload.half_equal:
        rows = [row | {"equal": index % 2} for index, row in enumerate(rows)]
    kind = "GivenLengths" if workload.median_length else "Observing" if workload.turns > 1 else None
    agent = {"agent": f"{HERE / 'workloads.py'}:{kind}", "agent.workload": name} if kind else {}
    write = write_repeating_model if workload.quantization else write_model
    cache = {"rollout.kv_cache_dtype": workload.kv_cache_dtype} if workload.kv_cache_dtype else {}
    return {
        **agent,
        **cache,
        "model.path": write(workload.shape, folder / "model"),
        "model.quantization": workload.quantization or "null",
        "model.lora_targets": f"[{','.join(workload.lora_targets)}]",
        "model.lora_rank": workload.lora_rank,
        "data.train_files": write_rows(workload.shape, rows, folder / "rows.jsonl"),
        "data.train_batch_size": workload.prompts,
        "sampler": "sequential",  # so that each step has the same share of equal groups
        "rollout.n": workload.samples,
        "rollout.max_new_tokens": workload.response_length,
        "reward.function": f"{HERE / 'workloads.py'}:{workload.reward}",
        "trainer.save_freq": 0,
    }


if __name__ == "__main__":
    main()
