"""Reads a recipe and its overrides into one tree of settings, and writes a config back as a recipe."""

import re
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import yaml

from rlcore.config.options import Spelled, is_verbatim, option_names
from rlcore.config.recipes import shipped_recipes
from rlcore.config.schema import GROUPS, SECTIONS, Config
from rlcore.errors import UsageError, suggest
from rlcore.runtime.redaction import hidden

Overrides = Mapping[str, Any] | Sequence[str]

_MOST_VALUES = 1_000_000
_MOST_LEVELS = 100


def read_settings(
    recipe: str | Path, overrides: Overrides, shipped: Mapping[str, Path]
) -> tuple[dict[str, Any], set[str]]:
    """Return the settings by section, and the keys that the user has set. A group's component is its "name"."""
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else list(map(_split, overrides))
    tree: dict[str, Any] = {}
    given: set[str] = set()
    for layer, is_users in [*_layers(str(recipe), shipped, Path(), ()), (pairs, True)]:
        leaves = [leaf for key, value in layer for leaf in _leaves(str(key), value)]
        given |= {".".join(key.split(".")[:2]) for key, _ in leaves if is_users and "." in key}
        # Choices go first, because a new choice discards the options that earlier layers gave the old one.
        for key, value in sorted(leaves, key=lambda leaf: not leaf[0].endswith(".name")):
            _assign(tree, key, value)
            # Notes the secrets now, since an error in any other setting may quote them.
            hidden(key.rpartition(".")[2], _plain(value, escape=False, may_be_rows=key.startswith("data.")))
    return tree, given


def write_recipe(config: Config, versions: Mapping[str, str]) -> str:
    """Return YAML that `read_settings` takes again. Python objects stand in it by name only."""
    tree: dict[str, Any] = {}
    for key, value in flat_settings(config).items():
        section, name = key.split(".")
        tree.setdefault(section, {})[name] = value
    return as_yaml({**tree, "versions": dict(versions)})


def as_yaml(tree: Mapping[str, Any]) -> str:
    """Return a tree of settings as YAML, in its own order."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flat_settings(config: Config) -> dict[str, Any]:
    """Return every key with its value, as JSON can hold it, and without secrets."""
    settings: dict[str, Any] = {}
    for section in {**SECTIONS, **GROUPS}:
        if section in GROUPS:
            settings[f"{section}.name"] = config.names[section]
        for holder in filter(None, (getattr(config, section, None), getattr(config.components, section, None))):
            for name in option_names(type(holder)):
                resolves = not is_verbatim(type(holder), name)
                value = _plain(getattr(holder, name), resolves, may_be_rows=section == "data")
                settings[f"{section}.{name}"] = hidden(name, value, resolves)
    return settings


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


for _dialect in (_Loader, _Dumper):  # YAML 1.1 takes 1e-5 for text
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def _layers(
    recipe: str, shipped: Mapping[str, Path], base: Path, parents: tuple[Path, ...]
) -> Iterator[tuple[list[tuple[str, Any]], bool]]:
    """Yield the settings of each of `defaults`, then the recipe's own, each with whether a user wrote them."""
    # A user's file comes before a plugin's recipe, so that installing a plugin changes no run.
    local = [base / Path(recipe).expanduser(), base / f"{recipe}.yaml"]
    found = [p.resolve() for p in (shipped_recipes().get(recipe), *local, shipped.get(recipe)) if p and p.is_file()]
    path = min(found, key=lambda path: path in parents, default=None)
    if path is None:
        raise UsageError(f"{recipe} is neither a YAML file nor a shipped recipe. {suggest(recipe, shipped)}")
    if path in parents:
        raise UsageError(f"{path} includes itself through `defaults`. Remove that entry.")
    try:
        with path.open("rb") as file:
            settings = yaml.load(file, _Loader)
        _check_size(settings, path)
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as YAML in UTF-8. Correct it: {error}") from None
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold sections of keys, such as `model: {{path: ...}}`.")
    is_from_a_run = settings.pop("versions", None) is not None
    if is_from_a_run:
        _follow_moved_data(settings.get("data") or {})
    is_users = not is_from_a_run and path not in {each.resolve() for each in shipped.values()}
    defaults = settings.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict):
            yield [(str(group).removeprefix("override "), name) for group, name in entry.items()], is_users
        elif entry != "_self_":
            yield from _layers(str(entry), shipped, path.parent, (*parents, path))
    yield list(settings.items()), is_users


def _follow_moved_data(data: dict[str, Any]) -> None:
    """A run's config.yaml may name the quickstart's rows by the module that held them when it was written."""
    for key in ("train_files", "val_files"):
        if isinstance(data.get(key), str):
            data[key] = re.sub(r"^rlcore[.]recipes[.]", "rlcore.config.recipes.", data[key])


def _check_size(settings: Any, path: Path) -> None:
    """A few aliases can stand for billions of values."""
    level = [settings]
    count = 0
    for _ in range(_MOST_LEVELS):
        inner = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if (count := count + sum(map(len, inner))) > _MOST_VALUES:
            break
        if not (level := [item for items in inner for item in items]):
            return
    raise UsageError(
        f"{path} has above {_MOST_VALUES:,} values or {_MOST_LEVELS} levels. Move data into files of its own."
    )


def _split(override: str) -> tuple[str, Any]:
    key, equals, value = override.lstrip("+").partition("=")
    if not equals or not key:
        raise UsageError(f"{override!r} is not an override. Write key=value, with no spaces around the =.")
    return key, Spelled(value) if "." in key else Spelled(value).parse()


def _leaves(key: str, value: Any) -> list[tuple[str, Any]]:
    is_inherited = key.partition(".")[2] in ("engine", "optim")  # as critic.optim, whose keys are set one by one
    if isinstance(value, Mapping) and ("." not in key or is_inherited):
        return [leaf for name, item in value.items() for leaf in _leaves(f"{key}.{name}", item)]
    if "." in key:
        return [(key, value)]
    if value is None and (key in GROUPS or key in SECTIONS):
        return []
    if key in SECTIONS and key not in GROUPS:
        raise UsageError(f"{key} is a section. Set a key in it, as in {key}.{option_names(SECTIONS[key])[0]}.")
    return [(f"{key}.name" if key in GROUPS else key, value)]


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node = tree
    for parent in parents:
        node[parent] = dict(node[parent]) if isinstance(node.get(parent), dict) else {}
        node = node[parent]
    if last == "name" and len(parents) == 1 and node.get("name", GROUPS.get(parents[0])) not in (value, "auto"):
        shared = option_names(SECTIONS[parents[0]]) if parents[0] in SECTIONS else []
        for option in set(node) - set(shared):
            del node[option]
    node[last] = value


def _plain(value: Any, escape: bool, may_be_rows: bool) -> Any:
    if isinstance(value, str | PathLike):
        text = str(fspath(value))
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if escape else text
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item, False, may_be_rows and key == "path") for key, item in value.items()}
    if isinstance(value, list | tuple) and not (
        may_be_rows and any(isinstance(v, dict) and "path" not in v for v in value)
    ):
        return [_plain(item, escape, may_be_rows) for item in value]
    return f"<Python object {getattr(value, '__name__', type(value).__name__)}>"
