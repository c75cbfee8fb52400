"""`python -m rlcore.config.reference` prints every key, those of the installed plugins too."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator

from rlcore.config.options import described_options
from rlcore.config.schema import GROUPS, SECTIONS
from rlcore.contracts import KINDS, members_of
from rlcore.registry import Registry

_INTRODUCTION = """\
# Reference

`python -m rlcore.config.reference > docs/reference.md` writes this page from the dataclasses. A recipe may change these
defaults. `group=name` chooses a component, and `group.option=value` sets its options. Where exactly one engine or
rollout is installed, that one is the default."""


# A field's meaning is the comment at the end of its line, or the comment lines right above it.
_COMMENTED_FIELD = re.compile(r"^((?:    # .*\n)*)    (\w+): .*?(?:  # (.*))?$", re.MULTILINE)


def reference() -> str:
    """Return the page as Markdown."""
    registry = Registry()
    parts = [_INTRODUCTION]
    for section in {**SECTIONS, **GROUPS, "tool": None}:
        parts.append(f"## {section}")
        if section in SECTIONS:
            parts += _table(SECTIONS[section], f"{section}.")
        for plugin in registry.plugins:
            for component in plugin.components.get(section, ()):
                parts += _component(section, component.name, registry.load(section, component.name), plugin.package)
    return "\n\n".join([*parts, *_capabilities()]) + "\n"


def _component(section: str, name: str, cls: type, package: str) -> Iterator[str]:
    title = name if section == "tool" else f"{section}={name}"
    default = "the default, " if GROUPS.get(section) == name else ""
    has_docstring = not (cls.__doc__ or "").startswith(f"{cls.__name__}(")  # dataclasses make one of the signature
    summary = (inspect.getdoc(cls) or "").partition("\n\n")[0] if has_docstring else ""
    summary = " ".join(summary.split()).replace("*", "\\*").replace("_", "\\_")
    yield f"**`{title}`**, {default}from {package}. {summary}".rstrip()
    yield from _table(cls, "" if section == "tool" else f"{section}.")


def _capabilities() -> Iterator[str]:
    yield "## Capabilities"
    yield "A [component](plugins.md#contracts) may list these names in `supports` and in `needs`."
    rows = [("Kind", "In", "Name", "Meaning", "Brings"), ("---",) * 5]
    for name, kind in KINDS.items():
        for attribute, members in (("supports", kind.capabilities), ("needs", kind.needs)):
            for member in members:
                methods = ", ".join(f"`{method}`" for method in members_of(member.protocol))
                rows.append((name, f"`{attribute}`", f"`{member.value}`", member.meaning, methods))
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _table(cls: type, prefix: str) -> Iterator[str]:
    comments: dict[str, str] = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for above, name, beside in _COMMENTED_FIELD.findall(inspect.getsource(base)):
            if comment := " ".join([*re.findall(r"# (.*)", above), beside]).strip():
                comments[name] = comment
    rows = [
        (f"`{prefix}{field.name}`", _default(field), words, comments.get(field.name, ""))
        for field, words in described_options(cls)
    ]
    if rows:
        rows = [("Key", "Default", "Takes", "Meaning"), ("---", "---", "---", "---"), *rows]
        yield "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _default(field: dataclasses.Field[object]) -> str:
    if field.default is field.default_factory is dataclasses.MISSING:
        return "required"
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, default=str)
    return f"`{text}`" if len(text) < 60 else "a long text"


if __name__ == "__main__":
    print(reference(), end="")
