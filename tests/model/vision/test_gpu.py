"""Compiled layers, the Triton kernels and CUDA graphs, with images."""

import pytest
import torch
from picture_checks import check_engine, check_ranks, check_rollout, expectation

from rlcore.builtin.devices import Cuda
from rlcore_fsdp.native.rollout import NativeRollout

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_engine_in_float32(tiny):
    check_engine(tiny("qwen2_5_vl"), Cuda())


@pytest.mark.parametrize("architecture", ["qwen3_vl", "gemma3"])
def test_engine_in_bfloat16_with_recomputation(tiny, architecture):
    check_engine(tiny(architecture), Cuda(), torch.bfloat16, activation_checkpointing=True)


def test_sharded_engine(tiny):
    check_ranks(*expectation(tiny("idefics3")), device=Cuda(), param_offload=True, compile=False)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("qwen2_5_vl", torch.float32),
        ("qwen3_vl", torch.bfloat16),
        ("qwen3_5", torch.float32),
        ("gemma4", torch.float32),
    ],
)
def test_rollout(tiny, architecture, dtype):
    check_rollout(tiny(architecture), NativeRollout(), Cuda(), dtype)
