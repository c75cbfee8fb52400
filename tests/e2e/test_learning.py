"""Real models, for minutes."""

import pytest

import rlcore

pytestmark = pytest.mark.learn


@pytest.mark.parametrize("seed", range(3))
def test_quickstart_gains_thirty_points(tmp_path, seed):
    first, *_, last = rlcore.run("quickstart", {"trainer.seed": seed, "trainer.output_dir": tmp_path}).metrics
    assert last["val/reward/mean"] - first["val/reward/mean"] >= 0.3
