"""The estimate of `rlcore check` beside the measured peak of two steps, on a GPU.

python benchmarks/memory_estimate.py [--even] [--ranks N] 0.6B|1.7B|8B-LoRA [key=value ...]

With --even, every episode has the same length. Ranks share the GPUs if there are too few.
"""

import argparse
import os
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
ON_EACH_RANK = """
import os, sys, torch, rlcore
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):  # NCCL then has to take the ranks for machines
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], LOCAL_RANK="0")
rlcore.run("grpo", sys.argv[1:])
print(f"peak {torch.cuda.max_memory_allocated() / 2**30} {torch.cuda.max_memory_reserved() / 2**30}")
"""


def measure(args: argparse.Namespace, folder: Path) -> None:
    shape, extra = MODELS[args.model]
    settings = [
        f"model.path={write_model(shape, folder / 'model')}",
        f"data.train_files={write_rows(shape, [{'prompt': 128}] * 64, folder / 'rows.jsonl')}",
        f"reward.function={Path(__file__).with_name('workloads.py')}:odd_share",
        f"trainer.output_dir={folder / 'run'}",
        f"rollout.stop_token_ids={list(range(0 if args.even else 400))}",  # about half the episodes then stop early
        *("rollout.max_new_tokens=256", "trainer.total_steps=2", "trainer.save_freq=0", *extra, *args.keys),
    ]
    as_rank_0 = os.environ | {"WORLD_SIZE": str(args.ranks), "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    checked = _output(["-m", "rlcore", "check", "grpo", *settings], as_rank_0)
    print(checked[checked.index("Memory") :])
    (folder / "rank.py").write_text(ON_EACH_RANK)
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={args.ranks}", "--master-addr=127.0.0.1"]
    ran = _output([*torchrun, f"--master-port={20000 + os.getpid() % 10000}", folder / "rank.py", *settings], None)
    peaks = re.findall(r"peak ([\d.]+) ([\d.]+)", ran)
    allocated, reserved = (max(map(float, each)) for each in zip(*peaks, strict=True))
    estimate = float(*re.findall(r"about ([\d.]+) of", checked))
    print(f"estimated {estimate:.1f} GiB, allocated {allocated:.1f}, reserved {reserved:.1f}")
    print(f"The estimate is {estimate / reserved - 1:+.0%} of the reserved peak.")


def _output(arguments: list, environment: dict[str, str] | None) -> str:
    return subprocess.run(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--even", action="store_true")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("keys", nargs="*")
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args(), Path(scratch))
