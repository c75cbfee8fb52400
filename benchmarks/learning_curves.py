"""Trains the quickstart's model on its task by PPO, DAPO and GSPO, and draws the curves of docs/algorithms.md.

python benchmarks/learning_curves.py runs/curves docs/learning_curves.svg

A recipe whose finished run is in the folder already is not trained again.
"""

import json
import sys
from pathlib import Path

import yaml
from curve import chart

import rlcore
from rlcore.config.recipes import shipped_recipes

RECIPES = ("ppo", "dapo", "gspo")
STEPS = 24


def accuracies(recipe: str, folder: Path) -> dict[int, float]:
    """Of greedy validation, by step."""
    if not (folder / "model").exists():
        task = yaml.safe_load(shipped_recipes()["quickstart"].read_text())
        del task["defaults"]
        steps = {"algorithm.mini_batch_size": 4, "trainer.total_steps": STEPS, "trainer.test_freq": 4}
        rlcore.run(recipe, task | steps | {"rollout.n": 8, "algorithm.max_refills": 2, "trainer.output_dir": folder})
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["val/reward/exact/mean"] for line in lines if "val/count" in line}


if __name__ == "__main__":
    runs, picture = map(Path, sys.argv[1:])
    curves = {recipe: accuracies(recipe, runs / recipe) for recipe in RECIPES}
    print(curves)
    picture.write_text(chart(curves))
