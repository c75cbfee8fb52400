"""Imports what a "module:name" or "file.py:name" string points at."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore.errors import UsageError, suggest

_TARGET = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_]\w*")
_user_modules: set[str] = set()
_user_folders: set[Path] = set()


def is_target(text: str) -> bool:
    return _TARGET.fullmatch(text) is not None


def load_target(target: str) -> Any:
    where, _, name = target.rpartition(":")
    path = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"{target}: there is no file {path}. Check the path.")
    try:
        module = _import_file(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{target} cannot be imported. Fix or install it:\n{describe(error)}") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(f"{where} does not define {name}. {suggest(name, defined)}")
    return getattr(module, name)


def send_user_code_by_value(pickler: Any) -> None:
    """Makes a cloudpickle send users' files and their neighbours whole, since other machines may lack them."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and module.__name__ in sys.modules:
            package = module.__name__.partition(".")[0]
            places = [folder / name for folder in _user_folders for name in (package, f"{package}.py")]
            is_users = module.__name__ in _user_modules or any(Path(file).is_relative_to(place) for place in places)
            if is_users and package != "rlcore":
                pickler.register_pickle_by_value(module)


def describe(error: BaseException) -> str:
    """The error, and the line that raised it unless that is the import machinery's."""
    text = "".join(traceback.format_exception_only(error)).strip()
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return text if "importlib" in frame.filename else f"{text} ({frame.filename}, line {frame.lineno})"


def _import_file(path: Path) -> ModuleType:
    # Named by content too, so that a notebook's next run sees an edit.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]
    name = f"{path.stem.replace('.', '_')}_{digest}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for imports of its neighbours
        _user_modules.add(name)
        _user_folders.add(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
