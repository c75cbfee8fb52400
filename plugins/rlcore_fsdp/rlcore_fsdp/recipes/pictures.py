"""Draws the data of the recipe `pictures`: two shapes of different colours, and a question about the left one."""

import io
import random
from typing import Any

_COLOURS = ("Red", "Green", "Blue", "Yellow", "Black", "Purple")
_QUESTION = "What color is the shape on the left? Answer with one word."
_SIDE = 128
_VALIDATION = 60
_TRAIN = 400


def train() -> list[dict[str, Any]]:
    """Return the training rows, whose seeds differ from those of the validation rows."""
    return [_row(seed) for seed in range(_VALIDATION, _VALIDATION + _TRAIN)]


def validation() -> list[dict[str, Any]]:
    """Return the held-out rows, which are the same in every run."""
    return [_row(seed) for seed in range(_VALIDATION)]


def _row(seed: int) -> dict[str, Any]:
    from PIL import Image, ImageDraw

    draw = random.Random(seed)
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    colours = draw.sample(_COLOURS, 2)
    pen = ImageDraw.Draw(image)
    for half, colour in enumerate(colours):
        size = draw.randrange(30, 56)
        x = half * _SIDE // 2 + draw.randrange(2, _SIDE // 2 - size)
        y = draw.randrange(2, _SIDE - size)
        draw.choice((pen.ellipse, pen.rectangle))((x, y, x + size, y + size), colour)
    image.save(file := io.BytesIO(), "png")
    return {"question": _QUESTION, "image": file.getvalue(), "answer": [colours[0], f"{colours[0]}."]}
