"""Draws a run's validation accuracy, as the README and docs/vision.md show it.

rlcore run quickstart trainer.test_freq=4 trainer.output_dir=runs/quickstart
python benchmarks/curve.py runs/quickstart docs/quickstart.svg
"""

import json
import sys
from pathlib import Path

COLOURS = ("#0072b2", "#d55e00", "#009e73")


def chart(curves: dict[str, dict[int, float]]) -> str:
    steps = max(max(curve) for curve in curves.values())

    def point(step: float, accuracy: float) -> tuple[int, int]:
        return round(50 + 440 * step / steps), round(230 - 200 * accuracy)

    def text(x: int, y: int, words: object, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{x}" y="{y}" {style}>{words}</text>'

    parts = [
        '<rect width="520" height="275" fill="white"/>',
        text(270, 16, "Validation accuracy"),
        text(270, 266, "step"),
    ]
    for accuracy in (0, 0.25, 0.5, 0.75, 1):
        x, y = point(0, accuracy)
        parts += [f'<path d="M{x} {y}h440" stroke="#ddd"/>', text(x - 22, y + 4, f"{accuracy:.0%}")]
    parts += [text(point(step, 0)[0], 248, step) for step in range(0, steps + 1, 4)]
    for index, (recipe, curve) in enumerate(curves.items()):
        points = " ".join("{},{}".format(*point(*each)) for each in curve.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{COLOURS[index]}" stroke-width="2"/>')
        parts.append(text(450, 194 + 15 * index, recipe, f'fill="{COLOURS[index]}"'))
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="520" height="275" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    picture.write_text(chart({"": {line["step"]: line["val/reward/mean"] for line in lines if "val/count" in line}}))
