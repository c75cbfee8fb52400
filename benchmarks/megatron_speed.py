"""Tokens a second in the updates of GRPO and of supervised training, for engine=megatron beside engine=fsdp.

    python benchmarks/megatron_speed.py [dense] [moonlight] [--modes plain default] [--steps 3] [--shrink 1]

An update is the planning and collating of its micro-batches, their forward and backward passes, and the optimiser's
step. A figure is from the median update after the first. "plain" has compile=false on both, and gives each episode a
prompt of its own, so that fsdp has no prefix to share. --shrink divides the numbers of rows and layers.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from workloads import QWEN3_0_6B, WORKLOADS, write_model

from rlcore import Episode, Group, Prompt, Trajectory
from rlcore.batches import Row, collate, rows_of
from rlcore.batches.planning import plan
from rlcore.builtin.devices import Cpu, Cuda
from rlcore.builtin.losses import Clipped, CrossEntropy
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import Engine, EngineSetup
from rlcore.objective import Objective, set_weights
from rlcore_fsdp.engine import FsdpEngine
from rlcore_megatron.engine import MegatronEngine

# The first four layers of Moonlight-16B-A3B, with a fifth of its vocabulary: 2.0 billion parameters.
MOONLIGHT = {
    "model_type": "deepseek_v3",
    "vocab_size": 32768,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 8192,
}
SHAPES = {"dense": QWEN3_0_6B, "moonlight": MOONLIGHT}
DEVICE = Cuda() if Cuda.available() else Cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=SHAPES)
    parser.add_argument("--modes", nargs="+", choices=("plain", "default"), default=["plain", "default"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--shrink", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            shape = SHAPES[name] | {"num_hidden_layers": max(SHAPES[name]["num_hidden_layers"] // args.shrink, 1)}
            folder = write_model(shape, Path(scratch, name))
            for mode in args.modes:
                tasks = {
                    "grpo": (episodes(shape["vocab_size"], mode == "default", args.shrink), Objective(Clipped())),
                    "sft": (demonstrations(shape["vocab_size"], args.shrink), Objective(CrossEntropy())),
                }
                for kind in (MegatronEngine, FsdpEngine):
                    for line in measure(kind(compile=mode == "default"), folder, tasks, args.steps):
                        print(f"{name:<10}{mode:<8}{kind.__name__:<15}{line}", flush=True)
                    gc.collect()


def measure(engine: Engine, folder: Path, tasks: dict[str, tuple[list[Row], Objective]], steps: int) -> Iterator[str]:
    with closing(engine):
        layout = engine.start(EngineSetup(ModelConfig(str(folder)), DEVICE, DEVICE.dtype, OptimConfig()))
        budget = layout.max_tokens_per_micro_batch
        for task, (rows, objective) in tasks.items():
            lengths, groups = [len(row.ids) for row in rows], [row.group for row in rows]
            prefixes, times, norms = [row.prefix * layout.shares_prefixes for row in rows], [], []
            for _ in range(steps + 1):
                start = time.perf_counter()
                (parts,) = plan(lengths, prefixes, groups, 1, budget, lambda first, last: last - first)
                engine.forward_backward([collate([rows[index] for index in part]) for part in parts], objective)
                norms.append(engine.step(0.0))
                DEVICE.synchronize()
                times.append(time.perf_counter() - start)
            speed = sum(lengths) / median(times[1:])
            yield f"{task:<5}{speed:8.0f} tokens/s  first {times[0]:5.1f} s  budget {budget}  gradient {norms[0]:.4g}"


def episodes(vocabulary: int, shared: bool, shrink: int) -> list[Row]:
    math = WORKLOADS["math"]
    samples = math.samples if shared else 1
    count = math.prompts * math.samples // shrink // samples
    return _rows(vocabulary, [(math.prompt_length, math.response_length)] * max(count, 1), samples)


def demonstrations(vocabulary: int, shrink: int) -> list[Row]:
    """Of the lengths in sft_speed.py."""
    lengths = np.random.default_rng(0).lognormal(np.log(400), 0.7, 128 // shrink).clip(16, 2047).astype(int)
    return _rows(vocabulary, [(length // 4, length - length // 4) for length in lengths], 1)


def _rows(vocabulary: int, lengths: list[tuple[int, int]], samples: int) -> list[Row]:
    draw, groups = np.random.default_rng(0), []
    for prompt_length, response_length in lengths:
        prompt = Prompt(draw.integers(vocabulary, size=prompt_length, dtype=np.int32))
        trajectories = [Trajectory(prompt.token_ids) for _ in range(samples)]
        for trajectory in trajectories:
            trajectory.add_tokens(draw.integers(vocabulary, size=response_length), trained=True)
        groups.append(Group(prompt, [Episode([trajectory], "") for trajectory in trajectories]))
    rows = rows_of(groups)
    for row in rows:
        row.advantage = draw.normal()
    set_weights(rows, "token-mean")
    return rows


if __name__ == "__main__":
    main()
