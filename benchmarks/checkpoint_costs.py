"""How long a background save holds training up, and how much memory an export takes.

python benchmarks/checkpoint_costs.py save
python benchmarks/checkpoint_costs.py export GB [GB ...]
"""

import json
import math
import subprocess
import sys
import tempfile
import time
import unittest.mock
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import QWEN3_0_6B, SMOLLM2_135M, write_model, write_rows

import rlcore
from rlcore.checkpoints.dcp_format import DcpFormat
from rlcore.checkpoints.manifest import Manifest, Role
from rlcore.contracts import Engine, EngineState
from rlcore.trainer.checkpointer import Checkpointer
from rlcore.weights import Folder, View

# Prints the peak resident megabytes after the imports and after the export, and the export's seconds.
MEASURED_EXPORT = """
import re, sys, time, torch, rlcore.cli
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
before, began = peak(), time.perf_counter()
assert rlcore.cli.main(["export", *sys.argv[1:]]) == 0
print([before, peak(), time.perf_counter() - began])
"""


def export(folder: Path, gigabytes: float) -> None:
    """A model of Qwen3-0.6B's width, with as many layers as make that size in bf16. Its checkpoint is fp32."""
    layers = math.ceil((gigabytes * 1e9 / 2 - 151936 * 1024) / 15.73e6)
    config = AutoConfig.for_model(**QWEN3_0_6B | {"num_hidden_layers": layers})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    largest = torch.randn(151936 * 1024)
    tensors = {name: largest[: t.numel()].view(t.shape) for name, t in model.named_parameters()}
    checkpoint = Folder(folder / "step_1")
    views = {name: {name: View.of(tensor)} for name, tensor in tensors.items()}
    with unittest.mock.patch.object(torch.Tensor, "to", lambda self, *args, **kwargs: self):  # no room for a copy
        DcpFormat().save(
            SimpleNamespace(state=lambda: EngineState(tensors, {}, views)), checkpoint / "policy", ["model"]
        )()
    (checkpoint / "policy").write("config.json", config.to_json_string().encode())
    files = {path.removeprefix(f"{checkpoint}/"): digest for path, digest in checkpoint.written.items()}
    roles = {"policy": Role(1, 1, "bfloat16", ["config.json"])}
    Manifest(1, 1, "", "dcp", ["model"], roles, "", {}, {}, {}, files).commit(checkpoint)

    command = [sys.executable, "-c", MEASURED_EXPORT, str(checkpoint), str(folder / "out")]
    before, peak, seconds = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    size = sum(file.stat().st_size for file in (folder / "out").iterdir()) / 1e9
    print(
        f"{size:.1f} GB in {seconds:.0f} s: {peak - before:.0f} MB above the interpreter with torch ({before:.0f} MB); "
        f"the largest tensor has {largest.numel() * 2 / 1e6:.0f} MB in bf16"
    )


def bare_copy(engine: Engine) -> tuple[float, int]:
    state, began = engine.state(), time.perf_counter()
    copies = [t.detach().to("cpu", copy=True) for t in (*state.model.values(), *state.optimizer.values())]
    return time.perf_counter() - began, sum(copy.nbytes for copy in copies)


def save(folder: Path) -> None:
    """Times the loop's call that saves, a bare copy of the same tensors, and the wait until the files are whole."""
    shape, times, tend = QWEN3_0_6B if torch.cuda.is_available() else SMOLLM2_135M, [], Checkpointer.tend

    async def timed(self: Checkpointer, save: bool) -> None:
        copy, size = (await self._policy.call(bare_copy))[0]
        began = time.perf_counter()
        await tend(self, save)
        held = time.perf_counter() - began
        await self.finish(save=False)
        times.append((size / 1e9, held, copy, time.perf_counter() - began))

    Checkpointer.tend = timed
    data = write_rows(shape, [{"prompt": 8, "completion": 8}] * 5, folder / "rows.jsonl")
    settings = {
        "model.path": write_model(shape, folder / "model"),
        "data.train_files": data,
        "data.train_batch_size": 1,
    }
    trainer = {"save_freq": 1, "max_ckpt_to_keep": 1, "output_dir": folder / "run"}
    rlcore.run("sft", settings | {"engine.compile": False, "trainer": trainer})
    size, held, copy, whole = map(median, zip(*times, strict=True))
    print(f"{size:.1f} GB: training is held {held:.2f} s, a bare copy takes {copy:.2f} s, the whole save {whole:.2f} s")


if __name__ == "__main__":
    for size in sys.argv[2:] if sys.argv[1:2] == ["export"] else [None]:
        with tempfile.TemporaryDirectory() as scratch:
            export(Path(scratch), float(size)) if size else save(Path(scratch))
