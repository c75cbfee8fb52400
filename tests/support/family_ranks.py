"""On two ranks, for each model's folder: the gradient under FSDP2 and under Ulysses is that of one process."""

import sys
from pathlib import Path

import torch.distributed as dist
from families import PADDED
from picture_checks import engine_on, joined
from pictures import OBJECTIVE, rows

from rlcore.runtime.collectives import collectives_on_loopback
from rlcore.testing.base import micro_batches, ragged_groups
from rlcore.testing.oracle import assert_tensors_agree

# The ranks' micro-batches differ in their number of padded batches, and one is empty.
PLANS = [[range(7), [7]], [range(8, 12), []]]


def gradient(folder, plan, **options):
    with engine_on(folder, **options) as engine:
        engine.forward_backward(micro_batches(rows(ragged_groups()), plan), OBJECTIVE)
        return joined(engine.gradients(2**20))


if __name__ == "__main__":
    expected = {folder: gradient(folder, [range(12)]) for folder in sys.argv[1:]}
    with collectives_on_loopback():
        dist.init_process_group("gloo")
        for folder, alone in expected.items():
            print(folder, flush=True)
            assert_tensors_agree(gradient(folder, PLANS[dist.get_rank()]), alone, 1e-5)
            if Path(folder).name not in PADDED:
                split = gradient(folder, [range(12)], ulysses_sequence_parallel_size=2, activation_checkpointing=True)
                assert_tensors_agree(split, alone, 1e-5)
        dist.destroy_process_group()
