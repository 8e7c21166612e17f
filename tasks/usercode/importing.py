"""Finds the object that `steps.py:name` or `package.module:name` refers to."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from tilewright.core.errors import RefusedError, suggest
from tilewright.core.redaction import redact
from tilewright.tasks.usercode.user_code import LOADED_BY_PATH, is_library_file, is_tilewright

_folders: set[Path] = set()  # where the user's files have been looked for
_appended: set[str] = set()  # those of them that were not on the path already
_files: dict[Path, ModuleType] = {}
_importing = ContextVar("importing", default=False)
_GUARD = "Put the script's own work under `if __name__ == '__main__':`"


def require_not_importing() -> None:
    """A job in a file's top lines would run whenever a task of that file is named, in a dry run too."""
    if _importing.get():
        raise RefusedError(f"it starts a job when imported. {_GUARD}")


def load_object(reference: str) -> object:
    """Import the user's file or module, and return the named object in it."""
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py") or os.sep in place
    if not all(part.isidentifier() for part in name.split(".")) or not (is_file or all(place.split("."))):
        raise RefusedError(
            f"'{reference}' does not name a function or class. Write steps.py:name or package.module:name."
        )
    found: object = _load_file(place) if is_file else _load_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [n for n in dir(found) if not n.startswith("_") and callable(getattr(found, n, None))]
            raise RefusedError(f"{place} has no '{name}'. {suggest(part, known)}")
        found = getattr(found, part)
    return found


class _SourceLoader(SourceFileLoader):
    """Ignores .pyc files, which miss an edit that keeps the size and falls within the same second."""

    source: bytes | None = None

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _SourceFinder:
    """Python's own search, with `_SourceLoader` for the files in the user's folders."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            is_library = is_library_file(spec.origin) or is_tilewright(name)
            if not is_library and not _folders.isdisjoint(Path(spec.origin).parents):
                spec.loader = _SourceLoader(name, spec.origin)
        return spec


def _load_file(place: str) -> ModuleType:
    path = Path(os.path.expanduser(place)).resolve()
    if not os.path.isfile(path):
        if not os.path.isdir(path.parent):
            raise RefusedError(f"Cannot load {place}: there is no folder {path.parent}.")
        nearby = suggest(path.name, (file.name for file in path.parent.glob("*.py")))
        raise RefusedError(f"Cannot load {place}: there is no such file in {path.parent}. {nearby}")
    with _explained(place):
        for module in (_files.get(path), sys.modules.get(path.stem)):
            if module and _file_of(module) == path:
                source = getattr(module.__loader__, "source", None)
                if source is None or source == path.read_bytes():
                    return module
        _forget_namesakes(path.parent)
        name = _free_name(path)
        spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        setattr(module, LOADED_BY_PATH, True)
        try:
            # A file named like a library must get the library when it imports that name.
            with _searching(path.parent, first=name == path.stem):
                spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)
            raise
    _files[path] = module
    return module


def _load_module(name: str) -> ModuleType:
    with _explained(name), _searching(Path.cwd(), first=True):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not error.name or not f"{name}.".startswith(f"{error.name}."):
                raise
            missing = error.name
    parent, _, last = missing.rpartition(".")
    folders = getattr(sys.modules.get(parent), "__path__", []) if parent else [os.getcwd()]
    where = f"in {parent}" if parent else "installed or in the current directory"
    nearby = suggest(last, (module.name for module in pkgutil.iter_modules(folders)))
    raise RefusedError(f"Cannot load {name}: there is no module '{last}' {where}. {nearby}")


def _file_of(module: object) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) else None


def _free_name(path: Path) -> str:
    """The file's own name, so that siblings which import it share it, unless another module has that."""
    name = path.stem
    if name.isidentifier():
        if name in sys.modules:
            if _file_of(sys.modules[name]) == path:
                return name
        elif not (spec := importlib.util.find_spec(name)) or (
            spec.origin and Path(spec.origin).resolve().parent in {path.parent, *_folders}
        ):
            return name
    name = name.replace(".", "_") + "_"
    while name in sys.modules or importlib.util.find_spec(name):
        name += "_"
    return name


def _forget_namesakes(folder: Path) -> None:
    """Let a second folder's `helpers.py` be imported, although a first folder had one too."""
    for name in {name.partition(".")[0] for name in sys.modules}:
        module = sys.modules.get(name)
        if isinstance(getattr(getattr(module, "__spec__", None), "loader", None), _SourceLoader):
            own = PathFinder.find_spec(name, [str(folder)])
            if own and own.origin and Path(own.origin).resolve() != _file_of(module):
                for loaded in [n for n in sys.modules if n.partition(".")[0] == name]:
                    del sys.modules[loaded]


@contextmanager
def _searching(folder: Path, *, first: bool) -> Iterator[None]:
    """Put a folder on the path. It stays for imports within functions, but behind the libraries."""
    if _SourceFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _SourceFinder)
    importlib.invalidate_caches()
    entry = str(folder)
    if entry not in sys.path:
        ours = [index for index, item in enumerate(sys.path) if item in _appended]
        sys.path.insert(min(ours, default=len(sys.path)), entry)
        _appended.add(entry)
    _folders.add(folder)
    if first:
        sys.path.insert(0, entry)
    try:
        yield
    finally:
        if first and entry in sys.path:
            sys.path.remove(entry)


@contextmanager
def _explained(place: str) -> Iterator[None]:
    """Turn a failure of the user's import into one line that says where it happened."""
    token = _importing.set(True)
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            (frame.filename, frame.lineno)
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename[0] != "<"
            and not is_library_file(frame.filename)
            and frame.filename not in _tilewright_files()
        ]
        cause = redact(f"{type(error).__name__}: {error}")
        if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
            frames.append((error.filename, error.lineno))
            cause = f"{type(error).__name__}: {error.msg}"
        elif isinstance(error, RefusedError):
            cause = str(error)
        elif isinstance(error, SystemExit):
            cause = f"it exits when imported. {_GUARD}"
        elif isinstance(error, ImportError) and "relative import" in cause:
            cause += ". Name a module of a package as package.module:name"
        where = "{}, line {}: ".format(*frames[-1]) if frames else ""
        raise RefusedError(f"Cannot load {place}: {where}{cause}") from None
    finally:
        _importing.reset(token)


def _tilewright_files() -> set[str | None]:
    ours = (module for name, module in list(sys.modules.items()) if is_tilewright(name))
    return {getattr(module, "__file__", None) for module in ours}
