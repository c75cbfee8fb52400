"""Lets a package offer names without importing their modules until someone asks for them."""

from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from typing import Any

from rlcore.runtime.garbage import uncollected


def lazy_getattr(package: str, names: Collection[str], modules: Sequence[str]) -> Callable[[str], Any]:
    """Return the package's `__getattr__`. It searches `modules` in order, so list the cheapest to import first."""

    def find(name: str) -> Any:
        if name in names:
            for module in modules:
                with uncollected():
                    defined = vars(import_module(f"{package}.{module}"))
                if name in defined:
                    return defined[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
