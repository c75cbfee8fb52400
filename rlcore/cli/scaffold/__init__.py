"""`rlcore new-plugin` writes a package with one working component and its conformance test."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path
from string import Template

from rlcore.errors import UsageError, suggest
from rlcore.registry import Registry
from rlcore.registry.plugins import HOOKS

_SUITES = {"loss": "Loss", "advantage": "Advantage", "reward": "RewardManager", "agent": "Agent", "tool": "Tool"}
_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "$name"
version = "0.1.0"
requires-python = ">=3.11"
# rlcore is left out, since pip would look for that name in the public index.
dependencies = []

[project.entry-points.rlcore]
$name = "$name"
"""
_HOOK = """\
import rlcore


@rlcore.hookimpl
def $hook() -> list[rlcore.Component]:
    return [rlcore.Component("$name", "$name.$kind:$cls")]  # imported only when a run chooses it
"""
_TEST = """\
from $name.$kind import $cls

from rlcore import testing


class Test$cls(testing.${suite}Suite):
    component = $cls()
"""


def new_plugin(kind: str, name: str) -> Path:
    """Write the package into the new folder `name`, print how to install it, and return the folder."""
    kind = "reward" if kind.replace("-", "_") == "reward_manager" else kind
    if kind not in _SUITES:
        raise UsageError(f"There is no template for {kind!r}. {suggest(kind, _SUITES)}")
    folder = Path(name)
    name = folder.name.replace("-", "_")
    if (
        not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name)
        or keyword.iskeyword(name)
        or name in ("none", "true", "false")
    ):
        raise UsageError(f"{name!r} cannot name a package. Use lower-case letters, digits and _, as in my_{kind}.")
    if folder.exists():
        raise UsageError(f"{folder} exists already. Choose another name, or remove it.")
    if name in Registry().names(kind) or find_spec(name):
        raise UsageError(f"An installed {kind} or module is named {name} already. Choose another name.")
    values = {
        "name": name,
        "kind": kind,
        "hook": HOOKS[kind],
        "cls": name.title().replace("_", ""),
        "suite": _SUITES[kind],
    }
    files = {"pyproject.toml": _PYPROJECT, f"{name}/__init__.py": _HOOK, f"tests/test_{name}.py": _TEST}
    if kind == "tool":
        files[f"tests/test_{name}.py"] += (
            '    arguments = {"text": "A note"}\n    expected = "A note"  # in its result\n'
        )
    files[f"{name}/{kind}.py"] = Path(__file__).with_name(f"{kind}.txt").read_text(encoding="utf-8")
    try:
        for file, template in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(Template(template).substitute(values), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{folder} cannot be written to ({error}). Choose another place.") from None
    use = f"agent=tool agent.tools=[{name}]" if kind == "tool" else f"{kind}={name}"
    print(
        f"Edit {folder / name / kind}.py. Then:\n  pip install -e {folder}/ pytest\n  pytest {folder}\n"
        f"  rlcore run quickstart {use}"
    )
    return folder
