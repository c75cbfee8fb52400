"""Every layout over real NCCL, on one GPU or on as many as there are."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import scenarios
import torch
from families import FAMILIES
from on_gpus import train
from runs import SUPPORT, finish, lines, python, start
from safetensors.torch import load_file

import rlcore
from rlcore.testing.oracle import assert_tensors_agree

pytestmark = pytest.mark.gpu

ULYSSES = "engine.ulysses_sequence_parallel_size"
TP, PP, EP = (f"engine.{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
CP = "engine.context_parallel_size"
MEGATRON = {"engine": "megatron"}
OFFLOAD = {"engine.param_offload": True, "engine.optimizer_offload": True}
QLORA = {"model.quantization": "nf4", "model.lora_rank": 4, "model.lora_targets": ["all-linear", "experts", "lm_head"]}
LAYOUTS = {  # the ranks, the model, the engine's keys, and those of GRPO alone
    "fsdp": (2, "qwen3", {}, {"algorithm.kl_coef": 0.01}),
    "lora": (2, "qwen3", {"engine.optimizer_offload": True}, {"model.lora_rank": 8}),
    "quantised": (2, "qwen3_moe", {}, QLORA),
    "triton_layers": (2, "qwen3_moe", {"engine.compile": True}, {}),
    "hybrid": (4, "qwen3", {"engine.fsdp_size": 2}, {}),
    "ulysses": (2, "qwen3", {ULYSSES: 2}, {}),
    "offload": (2, "qwen3", OFFLOAD, {}),
    "asynchrony": (2, "qwen3", {}, {"algorithm.max_staleness": 1}),
    "experts": (2, "qwen3_moe", {EP: 2}, {"algorithm.routing_replay": "trainer"}),
    "experts_ulysses": (4, "qwen3_moe", {EP: 2, ULYSSES: 2}, {}),
    "megatron_tensor": (2, "qwen3", MEGATRON | {TP: 2}, {}),
    "megatron_pipeline": (2, "qwen3", MEGATRON | {PP: 2}, {}),
    "megatron_context": (2, "qwen3", MEGATRON | {CP: 2}, {}),
    "megatron_offload": (2, "qwen3", MEGATRON | OFFLOAD, {"algorithm.max_staleness": 1}),
    "megatron_experts": (2, "qwen3_moe", MEGATRON | {EP: 2}, {}),
    "megatron_glm": (2, "glm4_moe", MEGATRON | {TP: 2, EP: 2}, {}),
    "megatron_qwen3_5": (4, "qwen3_5_moe_text", MEGATRON | {TP: 2, PP: 2, EP: 2}, {}),
}
# A small budget makes several micro-batches. Adam's larger epsilon does not blow up the rounding of a gradient of 0.
FP32 = {"model.dtype": "float32", "engine.compile": False, "engine.max_tokens_per_micro_batch": 96}
FP32 |= {"optim.lr": 1e-3, "optim.eps": 1e-3}


@pytest.fixture(scope="module")
def finished(request, tmp_path_factory):
    """Starts the selected layouts side by side. Each result is its folder, and that of the same job in one process."""
    root = tmp_path_factory.mktemp("nccl")
    chosen = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    tasks = {}

    def run(name, sft, grpo, alone):
        ranks, _, keys, more = LAYOUTS[name]
        (folder := root / name).mkdir()
        grpo = grpo | keys | more | {"trainer.output_dir": folder / "run", "rollout.max_cache_tokens": 4096}
        job = {"sft": sft | keys, "grpo": grpo, "checkpoint": alone / "checkpoint"}
        (folder / "job.json").write_text(json.dumps(job, default=str))
        status, output = finish(start(python(SUPPORT / "on_gpus.py", folder / "job.json", ranks=ranks)))
        assert status == 0, output
        return folder, alone

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        patch.setenv("NCCL_HOSTID", "one-machine")
        for name in (name for name in LAYOUTS if name in chosen):
            _, architecture, keys, _ = LAYOUTS[name]
            if architecture not in tasks:
                tasks[architecture] = scenarios.grpo(
                    root / architecture, architecture, **FAMILIES.get(architecture, {})
                )
            sft = FP32 | {"model.path": tasks[architecture]["model.path"], "engine": keys.get("engine", "fsdp")}
            if not (alone := root / f"{architecture} on {sft['engine']}").exists():
                train(sft, alone)
            tasks[name] = pool.submit(run, name, sft, tasks[architecture], alone)
        yield lambda name: tasks[name].result()


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_trains_resumes_and_syncs_as_one_process_does(finished, name):
    folder, alone = finished(name)
    assert_tensors_agree(load_file(folder / "gradient"), load_file(alone / "gradient"), 1e-4)
    weights = load_file(folder / "model/model.safetensors")
    assert_tensors_agree(weights, load_file(alone / "model/model.safetensors"), 1e-5)
    for transport in ("ipc", "collective"):
        torch.testing.assert_close(load_file(folder / transport), weights, atol=0, rtol=0)

    steps = lines(folder / "run/metrics.jsonl")  # of GRPO in bf16, compiled, with a colocated rollout
    assert len(steps) == 4
    assert all(0 < step["grad_norm"] < 100 for step in steps)
    fresh = steps[:1] if "algorithm.max_staleness" in LAYOUTS[name][3] else steps
    assert max(step["logprob_gap/mean"] for step in fresh) < 0.05


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="Ray gives each worker a GPU of its own")
def test_rollout_on_gpus_of_its_own_gets_the_weights_under_ray(tmp_path):
    apart = {"launcher": "ray", "launcher.workers": 2, "rollout.colocate": False, "rollout.workers": 1}
    steps = rlcore.run("grpo", scenarios.grpo(tmp_path, "qwen3") | apart).metrics
    assert max(step["logprob_gap/mean"] for step in steps) < 0.05
