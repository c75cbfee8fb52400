"""Whole runs on the NPU's fused ops."""

from pathlib import Path

import pytest
import scenarios
from npu_on_cpu import CALLS
from runs import lines, run_all
from safetensors.torch import load_file

import rlcore
from rlcore.testing.oracle import assert_tensors_agree


def job(folder, settings, device):
    spy = {"engine": f"{scenarios.PARTS}:Spy", "engine.report": str(folder / "gradient")}
    return "grpo", settings | spy | {"device": device, "trainer.total_steps": 2, "trainer.output_dir": str(folder)}


def assert_same(found, expected):
    assert_tensors_agree(load_file(found / "gradient"), load_file(expected / "gradient"), 1e-4)
    first, second = lines(found / "metrics.jsonl")[-2:]
    assert first["grad_norm"] > 0 and max(first["logprob_gap/mean"], second["logprob_gap/mean"]) < 1e-4


@pytest.mark.parametrize("rank", [0, 4])
def test_sampling_and_training_give_the_gradient_of_the_plain_run(tmp_path, rank):
    settings = scenarios.grpo(tmp_path, "qwen3_moe") | {"model.lora_rank": rank}
    CALLS.clear()
    rlcore.run(*job(tmp_path / "plain", settings, "cpu"))
    assert not CALLS
    rlcore.run(*job(tmp_path / "fused", settings, "npu_on_cpu:NpuOnCpu"))
    assert_same(tmp_path / "fused", tmp_path / "plain")
    assert len(CALLS) == 9 and min(CALLS.values()) > 2  # more than the check of the ops


def test_sharded_and_recomputed_under_ulysses(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("support")))
    settings = scenarios.grpo(tmp_path, "qwen3_moe")
    rlcore.run(*job(tmp_path / "plain", settings, "cpu"))
    spread = {"engine.ulysses_sequence_parallel_size": 2, "engine.activation_checkpointing": True}
    run_all(tmp_path, [job(tmp_path / "fused", settings | spread, "npu_on_cpu:NpuOnCpu")], ranks=2)
    assert_same(tmp_path / "fused", tmp_path / "plain")
