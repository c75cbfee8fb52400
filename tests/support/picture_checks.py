"""The engine and the native rollout against transformers, on any device. As a script, the engine on several ranks."""

import asyncio
import sys
from contextlib import closing, contextmanager

import torch
import torch.distributed as dist
from pictures import OBJECTIVE, VisionOracle, requests_of, rows

from rlcore.builtin.devices import Cpu
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import EngineSetup, RolloutSetup
from rlcore.runtime.collectives import collectives_on_loopback
from rlcore.testing.base import micro_batches
from rlcore.testing.oracle import assert_tensors_agree
from rlcore.testing.rollouts import Driver
from rlcore_fsdp.engine import FsdpEngine

CPU = Cpu()


@contextmanager
def engine_on(folder, device=CPU, dtype=torch.float32, model=(), **options):
    with closing(FsdpEngine(**options)) as engine:
        optim = OptimConfig(weight_decay=0.1)
        engine.layout = engine.start(EngineSetup(ModelConfig(str(folder), **dict(model)), device, dtype, optim))
        yield engine


@contextmanager
def started(rollout, model, device=CPU, dtype=torch.float32, **setup):
    with asyncio.Runner() as runner:
        try:
            runner.run(rollout.start(RolloutSetup(model, device, dtype, **setup)))
            yield Driver(rollout, runner.run)
        finally:
            runner.run(rollout.close())


def joined(buckets):
    return {name: tensor.cpu().clone() for bucket in buckets for name, tensor in bucket.items()}


def check_engine(folder, device=CPU, dtype=torch.float32, **options):
    oracle, exact = VisionOracle(folder), dtype == torch.float32
    groups = oracle.groups()
    expected, batches = oracle.backward(groups), micro_batches(rows(groups), [range(2 * len(groups))])
    with engine_on(folder, device, dtype, **options) as engine:
        gap = (engine.forward(batches)[0]["logprobs"] - expected).abs()
        assert gap.max() < 1e-4 if exact else gap.mean() < 0.05
        engine.forward_backward(batches, OBJECTIVE)
        assert_tensors_agree(joined(engine.gradients(2**20)), oracle.gradients(), 1e-4 if exact else 0.25)
        assert_tensors_agree(joined(engine.weights(2**20)), oracle.weights(), 0 if exact else 2**-8)


def check_rollout(folder, rollout, device=CPU, dtype=torch.float32, tokens=5, chosen=slice(None)):
    oracle = VisionOracle(folder)
    requests = requests_of(oracle.prompts()[chosen], tokens)
    with started(rollout, oracle.ours, device, dtype) as driver:
        gaps = oracle.gaps(requests, driver.generate(requests))
    assert len(gaps) == tokens * len(requests)
    assert gaps.max() < 1e-4 if dtype == torch.float32 else gaps.mean() < 0.05


def expectation(folder):
    """Comes before the process group, in which transformers would write files on one rank only."""
    oracle = VisionOracle(folder)
    oracle.backward(groups := oracle.groups())
    return folder, groups, oracle.gradients()


def check_ranks(folder, groups, expected, split=1, **options):
    """The second rank has text or nothing, and under Ulysses, one micro-batch has fewer images than ranks."""
    made, rest = rows(groups), [2, 3, *range(6, 2 * len(groups))]
    with engine_on(folder, ulysses_sequence_parallel_size=split, **options) as engine:
        alone = engine.layout.data_parallel_size == 1
        plans = [[[0, 1], [4, 5], rest]] if alone else [[[0, 1], [4], rest], [[5], [], []]]
        engine.forward_backward(micro_batches(made, plans[engine.layout.data_parallel_rank]), OBJECTIVE)
        found = joined(engine.gradients(2**20))
        assert_tensors_agree(found, {n: g for n, g in expected.items() if n in found}, 1e-4)
        frozen = dict(options.get("model", ())).get("freeze_vision", False)
        assert any("vis" in name for name in found) != frozen
        engine.step(0.01)
        before = joined(engine.weights(2**20))
        engine.forward_backward(micro_batches(made, [[4, 5]]), OBJECTIVE)  # no image on any rank
        engine.step(0.01)
        for name, tensor in joined(engine.weights(2**20)).items():
            stays = name not in found or any(part in name for part in ("vis", "connector", "projector"))
            assert torch.equal(tensor, before[name]) == stays, name


if __name__ == "__main__":
    cases = [expectation(folder) for folder in sys.argv[1:]]
    with collectives_on_loopback():
        dist.init_process_group("gloo")
        for case in cases:
            check_ranks(*case)
            check_ranks(*case, 2, activation_checkpointing=True)
        check_ranks(*cases[0], 2, model={"freeze_vision": True})
        dist.destroy_process_group()
