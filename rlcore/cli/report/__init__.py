"""`rlcore report` writes one self-contained HTML page about one run or several."""

import base64
import hashlib
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rlcore.errors import UsageError
from rlcore.runtime.redaction import hidden, scrubbed, without_known

_PARTS = Path(__file__).parent
_BYTES_A_RUN = 2**25  # a run's episodes are cut to this size, so that the page still opens quickly
_STEPS_A_SPLIT = 60


def report(runs: Sequence[str], out: str | None = None, watch_s: float | None = None) -> Path:
    """Write the page and return its path. With `watch_s`, rewrite it that often until Ctrl-C, and it reloads itself."""
    folders = [Path(run).expanduser() for run in runs]
    for folder in folders:
        if not (folder / "config.yaml").is_file():
            inner = sorted(str(config.parent) for config in folder.glob("*/config.yaml"))
            remedy = f"Did you mean {' '.join(inner[-3:])}?" if inner else "Give the folder of a run."
            raise UsageError(f"{folder} has no config.yaml. {remedy}")
    page = folders[0] / "report.html" if len(folders) == 1 else Path("report.html")
    if out:
        page = Path(out).expanduser()
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out must name an .html file, which {page} is not.")
    _write(page, folders, watch_s)
    print(f"The report is in {page.resolve()}", flush=True)
    with suppress(KeyboardInterrupt):
        while watch_s:
            time.sleep(watch_s)
            _write(page, folders, watch_s)
    return page


def _write(page: Path, folders: list[Path], watch_s: float | None) -> None:
    names = [folder.resolve().name for folder in folders]
    labels = names if len(set(names)) == len(names) else list(map(str, folders))
    content = {"runs": [_run(folder) | {"name": label} for folder, label in zip(folders, labels, strict=True)]}
    script = (_PARTS / "page.js").read_text(encoding="utf-8")
    parts = {
        "STYLE": (_PARTS / "page.css").read_text(encoding="utf-8"),
        "SCRIPT": script,
        "HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),  # no other script may run
        "DATA": without_known(json.dumps(content | {"reload": watch_s}, default=str)).replace("<", "\\u003c"),
    }
    html = re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], (_PARTS / "page.html").read_text(encoding="utf-8"))
    partial = page.with_name(f"{page.name}.partial")
    try:
        partial.write_text(html, encoding="utf-8")
        partial.replace(page)
    except OSError as error:
        raise UsageError(f"{page} cannot be written ({error}). Choose another with --out.") from None


def _run(folder: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load((folder / "config.yaml").read_bytes()) or {}
        settings = {f"{section}.{k}": _finite(hidden(k, v)) for section, keys in tree.items() for k, v in keys.items()}
    except (yaml.YAMLError, AttributeError, TypeError):
        raise UsageError(f"{folder}/config.yaml is not from rlcore. Give the folder of a run.") from None
    files = [
        (m[1], int(m[2]), f) for f in folder.glob("samples/*") if (m := re.fullmatch(r"(\w+)_(\d+)\.jsonl", f.name))
    ]
    splits = [sorted(file for file in files if file[0] == split) for split in ("train", "val")]
    chosen = [file for own in splits for file in _spread(own, _STEPS_A_SPLIT)]
    episodes: list[dict[str, Any]] = []
    images: dict[str, str] = {}
    for split, step, file in chosen:
        room = _BYTES_A_RUN / len(chosen)
        for episode in (line for line in _lines(file) if isinstance(line.get("response"), str)):
            episodes.append(episode | {"split": split, "step": step, "error": scrubbed(episode.get("error") or "")})
            for key in set(filter(str.isalnum, episode.get("images", ()))) - images.keys():
                with suppress(OSError):
                    images[key] = base64.b64encode((folder / "images" / f"{key}.jpg").read_bytes()).decode()
                    room -= len(images[key])
            if (room := room - len(json.dumps(episode))) < 0:
                break
    found = {"metrics": [line for line in _lines(folder / "metrics.jsonl") if "step" in line], "episodes": episodes}
    return found | {"settings": settings, "images": images, "skipped": len(files) - len(chosen)}


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the file's JSON objects, and skip a half line that a running job may have written."""
    with suppress(FileNotFoundError), file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                if isinstance(parsed := json.loads(line), dict):
                    yield _finite(parsed)


def _finite(value: Any) -> Any:
    """Replace NaN and infinities with None, since a browser's JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _spread(items: list[Any], count: int) -> list[Any]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    return items if len(items) <= count else [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]
