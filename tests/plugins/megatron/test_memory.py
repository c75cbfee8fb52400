"""The micro-batch budget, offloading, and the padding that FP8 needs."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from megatron_cases import TP, joined, started

from rlcore.batches import collate, rows_of
from rlcore.builtin.devices import Cpu
from rlcore.builtin.losses import CrossEntropy
from rlcore.config import ModelConfig, OptimConfig
from rlcore.model import Job, Model
from rlcore.objective import Objective, set_weights
from rlcore.testing import tiny_model
from rlcore.testing.base import ragged_groups
from rlcore.testing.oracle import assert_tensors_agree
from rlcore_megatron.options import Options

pytestmark = pytest.mark.backend

MB = 2**20


@dataclass
class Small(Cpu):
    def memory(self):
        return 100 * MB, 100 * MB


def test_budget_leaves_what_the_rollout_holds_and_is_the_estimates(tmp_path):
    model, budgets = Model.open(ModelConfig(str(tiny_model(tmp_path)))), []
    for reserved in (0, 70 * MB, 85 * MB):
        with started(tmp_path, device=Small(), beside_rollout=True, reserved_bytes=reserved) as engine:
            budgets.append(engine.layout.max_tokens_per_micro_batch)
        free = 100 * MB - reserved + 16 * model.parameters[0]
        job = Job(model, 1, torch.float32, True, True, free, longest=1, tokens=10**6, budget=None)
        assert engine.estimate(job).budget == budgets[-1]
    assert budgets[0] > budgets[1] > budgets[2]


def test_offloaded_steps_in_slices_give_the_same_weights_and_a_sync_has_the_cast_masters(tmp_path, monkeypatch):
    monkeypatch.setattr("rlcore_megatron.optimizer._STAGED", 1000)
    model, rows, masters = tiny_model(tmp_path), rows_of(ragged_groups()), []
    set_weights(rows, "token-mean")
    for layout in ({}, {"optimizer_offload": True}, {"optimizer_offload": True, "param_offload": True}):
        with started(model, layout, OptimConfig(weight_decay=0.1), dtype=torch.bfloat16) as engine:
            engine.forward_backward([collate(rows)], Objective(CrossEntropy()))
            engine.step(0.01)
            masters.append({name: tensor.clone() for name, tensor in engine.state().model.items()})
            synced = joined(engine.weights(2**14))
            for box in engine.held.boxes("master"):
                assert torch.equal(synced[box.name][box.place], box.tensor.bfloat16())
        assert_tensors_agree(masters[-1], masters[0], 1e-6)


@pytest.mark.parametrize(("recipe", "ranks", "block"), [("blockwise", 2, 128), ("mxfp8", 1, 32), ("mxfp8", 2, 32)])
def test_each_rank_has_whole_fp8_blocks_of_tokens(recipe, ranks, block):
    from rlcore_megatron.packing import packed_size

    groups = SimpleNamespace(tp=SimpleNamespace(size=lambda: ranks), cp=SimpleNamespace(size=lambda: 1))
    blueprint = SimpleNamespace(groups=groups, options=Options(fp8="hybrid", fp8_recipe=recipe, **{TP: ranks}))
    rows = rows_of(ragged_groups())
    assert {packed_size(collate(rows[:count]), blueprint) % (ranks * block) for count in range(len(rows))} == {0}
