import sys
from pathlib import Path

import pytest

from rlcore_fsdp.engine import FsdpEngine

sys.path.append(str(Path(__file__).parent))  # for ragged.py


@pytest.fixture
def spy():
    """An engine that keeps the gradient of every update, of any role."""

    class Spy(FsdpEngine):
        seen = []

        def step(self, lr):
            self.seen.append({name: t.clone() for bucket in self.gradients(2**16) for name, t in bucket.items()})
            return super().step(lr)

    return Spy
