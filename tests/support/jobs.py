"""Runs the jobs in a JSON file. One that fails as rlcore means it to leaves its message in error.txt."""

import gc
import json
import sys
from pathlib import Path

import rlcore


def run_jobs(file, **common):
    run = rlcore.run  # which imports the rest
    gc.freeze()  # as in conftest.py
    for recipe, settings in json.loads(Path(file).read_text()):
        try:
            run(recipe, settings | common)
        except (rlcore.UsageError, rlcore.RunError) as error:
            if not settings["trainer.output_dir"].endswith("fails"):
                raise
            Path(settings["trainer.output_dir"]).mkdir(exist_ok=True)
            Path(settings["trainer.output_dir"], "error.txt").write_text(str(error))


if __name__ == "__main__":
    run_jobs(sys.argv[1])
