"""The core's own recipes."""

from pathlib import Path


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
