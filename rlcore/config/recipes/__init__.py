"""The core's own recipes."""

from pathlib import Path


def shipped_recipes() -> dict[str, Path]:
    """Return the YAML files by their names."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
