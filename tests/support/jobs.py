"""Runs the jobs in a JSON file. One that fails as rlcore means it to leaves its message in error.txt."""

import json
import sys
from pathlib import Path

import rlcore


def run_jobs(file, **common):
    for recipe, settings in json.loads(Path(file).read_text()):
        try:
            rlcore.run(recipe, settings | common)
        except (rlcore.UsageError, rlcore.RunError) as error:
            if not settings["trainer.output_dir"].endswith("fails"):
                raise
            Path(settings["trainer.output_dir"]).mkdir(exist_ok=True)
            Path(settings["trainer.output_dir"], "error.txt").write_text(str(error))


if __name__ == "__main__":
    run_jobs(sys.argv[1])
