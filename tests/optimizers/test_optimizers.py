"""The shipped optimisers, against torch's and torchao's own classes, and in whole runs."""

import sys

import pytest
import scenarios
import torch
from runs import TORCHAO, as_arguments, outcome

import rlcore
from rlcore import testing
from rlcore.cli import main
from rlcore.config import OptimConfig
from rlcore.contracts import Shard, Weight
from rlcore.optimizers import AdamW, clip_by_norm, state_bytes
from rlcore.optimizers.adamw_8bit import AdamW8bit
from rlcore.optimizers.muon import Muon

MATRIX = Weight("model.layers.0.mlp.up_proj.weight", (96, 512))


@pytest.fixture(autouse=True, scope="module")
def with_torchao():
    """It stays on the path, since peft looks for the files of what has been imported."""
    sys.path.append(TORCHAO)
    TestAdamW8bit.component = AdamW8bit()


class TestAdamW(testing.OptimizerSuite):
    component = AdamW()


class TestAdamW8bit(testing.OptimizerSuite):
    pass


class TestMuon(testing.OptimizerSuite):
    component = Muon()


def torchaos(*args, **kwargs):
    from torchao.optim import AdamW8bit

    return AdamW8bit(*args, **kwargs)


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "bytes_each"),
    [
        (AdamW, torch.optim.AdamW, {}, 8),
        (AdamW8bit, torchaos, {}, 2.03),
        (Muon, torch.optim.Muon, {"adjust_lr_fn": "match_rms_adamw"}, 4),
    ],
    ids=["adamw", "adamw_8bit", "muon"],
)
def test_steps_are_those_of_the_librarys_own_class(ours, theirs, options, bytes_each, monkeypatch):
    monkeypatch.setattr("rlcore.optimizers.adamw_8bit._CHUNK", 20000)
    ours = ours()
    draw = torch.Generator().manual_seed(0)
    start = torch.randn(MATRIX.shape, generator=draw)
    master, expected = start.clone(), start.clone()
    oracle = theirs([expected], lr=0.01, weight_decay=0.1, **options)
    state = {key: torch.zeros(shape, dtype=dtype) for key, (shape, dtype) in ours.state_of(MATRIX).items()}
    for _ in range(5):
        expected.grad = torch.randn(MATRIX.shape, generator=draw)
        ours.update([Shard(MATRIX, master, expected.grad.clone(), state)], OptimConfig(weight_decay=0.1), 0.01)
        with torch.compiler.set_stance("force_eager"):
            oracle.step()
    # Muon iterates in bf16, whose sums a CPU's own kernels round in another order than ours.
    tolerance = torch.finfo(torch.bfloat16).eps if theirs is torch.optim.Muon else 1e-4
    assert (master - expected).norm() < tolerance * (expected - start).norm()
    assert state_bytes(ours, [MATRIX]) / master.numel() == pytest.approx(bytes_each, abs=0.01)


@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
def test_run_learns_and_resumes_bit_for_bit_and_only_with_the_same_optimiser(tmp_path, name):
    settings = scenarios.sft(tmp_path, "qwen3_moe") | {"optim": name, "optim.lr": 1e-2}
    whole = rlcore.run("sft", settings | {"trainer.output_dir": tmp_path / "whole"})
    assert whole.metrics[-1]["loss"] < 0.8 * whole.metrics[0]["loss"]
    rlcore.run("sft", settings | {"trainer.stop_after_step": 2})
    with pytest.raises(rlcore.UsageError, match=f"Set optim={name}"):
        rlcore.run("sft", settings | {"optim": "adamw"})
    rlcore.run("sft", settings)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_critic_inherits_the_optimiser_and_may_change_its_options(settings):
    keys = {"optim": "muon", "critic.optim.momentum": 0.5, "algorithm.mini_batch_size": None}
    assert rlcore.run("ppo", settings | keys).metrics[-1]["critic/grad_norm"] > 0


def test_check_refuses_an_engine_that_has_only_adamw(tmp_path, capsys):
    settings = scenarios.sft(tmp_path) | {"engine": "megatron", "optim": "muon"}
    assert main(["check", "sft", *as_arguments(settings)]) == 2
    assert "engine=megatron has only AdamW" in capsys.readouterr().err


def test_the_norm_of_large_gradients_is_that_of_fp64():
    torch.manual_seed(0)
    gradients = [torch.rand(shape) for shape in ((4096, 1024), (2**22,), (8, 64, 32), (0, 16), ())]
    expected = torch.cat([each.flatten() for each in gradients]).double().norm().item()
    assert clip_by_norm(gradients, gradients, 1.0, lambda total: total) == pytest.approx(expected, rel=1e-7)
    assert torch.cat([each.flatten() for each in gradients]).double().norm().item() == pytest.approx(1, rel=1e-6)
