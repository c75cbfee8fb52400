import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported

from rlcore.testing.runtime import tiny_run


@pytest.fixture
def settings(tmp_path):
    """Two steps of GRPO on a tiny model, into tmp_path / "run"."""
    return tiny_run(tmp_path)
