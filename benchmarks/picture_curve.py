"""Draws the curve of docs/vision.md.

rlcore run pictures trainer.output_dir=runs/pictures
python benchmarks/picture_curve.py runs/pictures docs/picture_curve.svg
"""

import json
import sys
from pathlib import Path

import learning_curves

if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    curve = {line["step"]: line["val/reward/mean"] for line in lines if "val/count" in line}
    learning_curves.STEPS, learning_curves.COLOURS = max(curve), {"grpo": "#0072b2"}
    picture.write_text(learning_curves.chart({"grpo": curve}))
