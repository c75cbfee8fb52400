"""An engine that runs in other processes load from this file."""

from dataclasses import dataclass

import torch.distributed as dist
from safetensors.torch import save_file

from rlcore.batches import collate, rows_of
from rlcore.testing.base import ragged_groups
from rlcore_megatron.engine import MegatronEngine


@dataclass
class Spy(MegatronEngine):
    """Before its first step, writes the unclipped gradient and the log-probabilities of some rows."""

    report: str = ""

    def step(self, lr):
        if report := self.report:
            self.report = ""
            gradients = {name: t.clone() for bucket in self.gradients(2**16) for name, t in bucket.items()}
            (outputs,) = self.forward([collate(rows_of(ragged_groups(temperature=0.7)))])
            if dist.get_rank() == 0:
                save_file(gradients, report)
                save_file(dict(outputs), f"{report}.outputs")
        return super().step(lr)
