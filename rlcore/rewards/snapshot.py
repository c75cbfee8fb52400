"""Keeps a reward's source as it was at launch, so that editing its files does not change a running job."""

import ast
import functools
import hashlib
import inspect
import linecache
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from rlcore.registry.targets import adopt_sources, file_of, is_target, read_source


@dataclass
class Snapshot:
    """Holds a reward's source files as they were at launch, and their digest."""

    sources: dict[Path, bytes]  # the function's file, and the user's modules that it imports
    digest: str


def take_snapshot(spec: Any, function: Callable[..., Any]) -> Snapshot | None:
    """Read the source of `function`, which the entry `spec` of reward.function gave. A shipped reward gives None."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(spec, str) and spec.endswith(".py"):
        spec += ":compute_score"
    is_named = isinstance(spec, str) and is_target(spec)
    if is_named and (file := file_of(spec)):
        return _of_file(file, file.parent)
    module = spec.rpartition(":")[0] if is_named else getattr(function, "__module__", None) or ""
    if _is_shipped(module):
        return None
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "").resolve()
    if module == "__main__" or file.suffix != ".py" or not file.is_file():
        # A script also holds the run's settings, and those may change without the reward changing.
        return Snapshot({}, _digest([_definition(function)]))
    return _of_file(file, file.parents[module.count(".") + (file.name == "__init__.py")])


def import_from_snapshot(sources: dict[Path, bytes]) -> None:
    """Make this process import these files from `sources` from now on, whatever is on the disk."""
    adopt_sources(sources)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(sources))
    for path, source in sources.items():  # for tracebacks
        linecache.cache[str(path)] = (len(source), None, source.decode(errors="replace").splitlines(True), str(path))


def _of_file(file: Path, root: Path) -> Snapshot:
    """Read a file and the user's modules that it imports. Its top-level imports find those in the folder `root`."""
    # The file may have added a folder such as ./lib to sys.path.
    folders = [root, *(folder for folder in map(_resolved, sys.path) if folder.is_relative_to(root))]
    folders = [folder for folder in dict.fromkeys(folders) if not _is_installed(folder)]
    sources: dict[Path, bytes] = {}
    pending = [file]
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path] = read_source(path)
            if folders:
                pending += _imported_files(path, sources[path], folders)
    return Snapshot(sources, _digest(list(sources.values())))


def _imported_files(path: Path, source: bytes, folders: list[Path]) -> Iterator[Path]:
    """Find imports by parsing the source, because those inside functions have not run yet."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return  # importing the file reports this
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
            bases = folders
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            bases = list(path.parents)[node.level - 1 : node.level] if node.level else folders
        else:
            continue
        for parts in (name.split(".") for name in names if not _is_shipped(name)):
            places = [base.joinpath(*parts[:depth]) for base in bases for depth in range(1, len(parts) + 1)]
            yield from (file.resolve() for place in places for file in _module_files(place) if file.is_file())


def _module_files(place: Path) -> tuple[Path, Path]:
    return place / "__init__.py", place.with_name(f"{place.name}.py")


def _is_shipped(module: str) -> bool:
    return module.partition(".")[0] in ("rlcore", "rlcore_algos")


def _is_installed(folder: Path) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), str(Path(inspect.__file__).parent)]
    return any(folder.is_relative_to(_resolved(library)) for library in libraries)


def _resolved(folder: str) -> Path:
    return Path(folder).resolve()


def _definition(function: Any) -> bytes:
    """Return the source of a function or of an object's class, or its bytecode if it has no source file."""
    definition = function if inspect.isroutine(function) else type(function)
    try:
        return inspect.getsource(definition).encode()
    except (OSError, TypeError):
        code = getattr(function if inspect.isroutine(function) else definition.__call__, "__code__", None)
        return _bytecode(code) if code else definition.__qualname__.encode()


def _bytecode(code: CodeType) -> bytes:
    # A set's repr differs from one process to the next.
    values = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
    constants = [_bytecode(each) if isinstance(each, CodeType) else each for each in values]
    return code.co_code + repr((code.co_names, constants)).encode()


def _digest(sources: list[bytes]) -> str:
    """Hash the sources without their paths, so that moving a project does not change its digest."""
    return hashlib.sha256(b"\0".join(sorted(sources))).hexdigest()


class _Finder:
    """Finds modules as Python does, and also those of the snapshot that have been deleted since."""

    def __init__(self, sources: dict[Path, bytes]) -> None:
        self._sources = sources
        self._names = {path.parent.name if path.name == "__init__.py" else path.stem for path in sources}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if (last := name.rpartition(".")[2]) not in self._names:
            return None
        for folder in sys.path if path is None else path:
            for file in _module_files(Path(folder, last)):
                if file.resolve() in self._sources:
                    return spec_from_file_location(name, file, loader=_Loader(name, str(file)))
            if (spec := PathFinder.find_spec(name, [folder])) and spec.origin:
                return spec
        return None


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(read_source(_resolved(self.path)), self.path, "exec", dont_inherit=True)
