"""A real model, for minutes."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.learn


@pytest.mark.parametrize("recipe", ["ppo", "dapo", "gspo"])
def test_recipe_gains_thirty_points_on_the_quickstart_task(tmp_path, recipe):
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/learning_curves.py"))
    first, *_, last = benchmark["accuracies"](recipe, tmp_path / recipe).values()
    assert last - first >= 0.3
