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

from tilewright.core.errors import RefusedError, suggest_name
from tilewright.core.redaction import redact
from tilewright.tasks.usercode.tracebacks import tilewright_files
from tilewright.tasks.usercode.user_code import LOADED_BY_PATH, is_library_file, is_tilewright

_user_folders: set[Path] = set()  # Where the user's files have been looked for.
_added_to_path: set[str] = set()  # The user's folders that were not on `sys.path` already.
_loaded_files: dict[Path, ModuleType] = {}  # The module last loaded from each file.
_importing = ContextVar("importing", default=False)  # Whether one of the user's modules is being imported.
_USE_MAIN_GUARD = "Put the script's own work under `if __name__ == '__main__':`"


def require_not_importing() -> None:
    """Refuses to start a job while one of the user's modules is being imported.

    A job in a file's top lines would run whenever a task of that file is named, in a dry run too.
    """
    if _importing.get():
        raise RefusedError(f"it starts a job when imported. {_USE_MAIN_GUARD}")


def load_object(reference: str) -> object:
    """Imports the user's file or module, and returns the named object in it."""
    location, _, name = reference.rpartition(":")
    is_file = location.endswith(".py") or os.sep in location
    is_valid_location = is_file or all(location.split("."))
    is_valid_name = all(part.isidentifier() for part in name.split("."))
    if not (is_valid_location and is_valid_name):
        raise RefusedError(
            f"'{reference}' does not name a function or class. Write steps.py:name or package.module:name."
        )
    value: object = _load_file(location) if is_file else _load_module(location)
    for part in name.split("."):
        if not hasattr(value, part):
            public = (attribute for attribute in dir(value) if not attribute.startswith("_"))
            known = [attribute for attribute in public if callable(getattr(value, attribute, None))]
            raise RefusedError(f"{location} has no '{name}'. {suggest_name(part, known)}")
        value = getattr(value, part)
    return value


class _SourceLoader(SourceFileLoader):
    """A loader that ignores .pyc files, which miss an edit that keeps the size and falls within the same second."""

    source: bytes | None = None  # What the module was compiled from, to tell whether its file has been edited.

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _SourceFinder:
    """Python's own search, with `_SourceLoader` for the files in the user's folders."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Finds a module, as an entry of `sys.meta_path` does."""
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            is_library = is_library_file(spec.origin) or is_tilewright(name)
            if not is_library and not _user_folders.isdisjoint(Path(spec.origin).parents):
                spec.loader = _SourceLoader(name, spec.origin)
        return spec


def _load_file(location: str) -> ModuleType:
    """Imports a file by its path, unless it has been imported and not edited since."""
    path = Path(os.path.expanduser(location)).resolve()
    if not os.path.isfile(path):
        if not os.path.isdir(path.parent):
            raise RefusedError(f"Cannot load {location}: there is no folder {path.parent}.")
        nearby = suggest_name(path.name, (file.name for file in path.parent.glob("*.py")))
        raise RefusedError(f"Cannot load {location}: there is no such file in {path.parent}. {nearby}")
    with _explaining_errors(location):
        for module in (_loaded_files.get(path), sys.modules.get(path.stem)):
            if module and _file_of(module) == path:
                source = getattr(module.__loader__, "source", None)
                if source is None or source == path.read_bytes():
                    return module
        _unload_clashing_modules(path.parent)
        name = _module_name_for(path)
        spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        setattr(module, LOADED_BY_PATH, True)
        try:
            # A file named like a library must get the library when it imports that name.
            with _folder_on_path(path.parent, first=name == path.stem):
                spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)
            raise
    _loaded_files[path] = module
    return module


def _load_module(name: str) -> ModuleType:
    """Imports a module by its name, looking in the current directory first."""
    with _explaining_errors(name), _folder_on_path(Path.cwd(), first=True):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not error.name or not f"{name}.".startswith(f"{error.name}."):
                raise  # The module exists, but something that it imports does not.
            missing = error.name
    parent, _, last = missing.rpartition(".")
    folders = getattr(sys.modules.get(parent), "__path__", []) if parent else [os.getcwd()]
    where = f"in {parent}" if parent else "installed or in the current directory"
    nearby = suggest_name(last, (module.name for module in pkgutil.iter_modules(folders)))
    raise RefusedError(f"Cannot load {name}: there is no module '{last}' {where}. {nearby}")


def _file_of(module: object) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) else None


def _module_name_for(path: Path) -> str:
    """The name to load a file under: its own, so that siblings which import it share it, unless that is taken."""
    name = path.stem
    if name.isidentifier() and _can_take_name(path, name):
        return name
    name = name.replace(".", "_") + "_"
    while name in sys.modules or importlib.util.find_spec(name):
        name += "_"
    return name


def _can_take_name(path: Path, name: str) -> bool:
    """Whether a file can be loaded under this name without hiding a library or replacing another file's module."""
    if name in sys.modules:
        return _file_of(sys.modules[name]) == path
    spec = importlib.util.find_spec(name)
    if spec is None:
        return True
    if not spec.origin:
        return False
    return Path(spec.origin).resolve().parent in {path.parent, *_user_folders}


def _unload_clashing_modules(folder: Path) -> None:
    """Unloads the user's modules for which a folder has another file of the same name.

    That lets a second folder's `helpers.py` be imported, although a first folder had one too.
    """
    for name in {name.partition(".")[0] for name in sys.modules}:
        module = sys.modules.get(name)
        loader = getattr(getattr(module, "__spec__", None), "loader", None)
        if not isinstance(loader, _SourceLoader):
            continue
        in_folder = PathFinder.find_spec(name, [str(folder)])
        if in_folder and in_folder.origin and Path(in_folder.origin).resolve() != _file_of(module):
            for loaded in list(sys.modules):
                if loaded.partition(".")[0] == name:
                    del sys.modules[loaded]


@contextmanager
def _folder_on_path(folder: Path, *, first: bool) -> Iterator[None]:
    """Puts a folder on `sys.path`, and with `first` at its front for the length of the block.

    The folder stays for imports within functions, but behind the libraries.
    """
    if _SourceFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _SourceFinder)
    importlib.invalidate_caches()
    entry = str(folder)
    if entry not in sys.path:
        # It goes ahead of the folders that were added earlier.
        earlier = [index for index, item in enumerate(sys.path) if item in _added_to_path]
        sys.path.insert(min(earlier, default=len(sys.path)), entry)
        _added_to_path.add(entry)
    _user_folders.add(folder)
    if first:
        sys.path.insert(0, entry)
    try:
        yield
    finally:
        if first and entry in sys.path:
            sys.path.remove(entry)


@contextmanager
def _explaining_errors(location: str) -> Iterator[None]:
    """Turns a failure of the user's import into one line that says where it happened."""
    token = _importing.set(True)
    try:
        yield
    except (Exception, SystemExit) as error:
        user_frames = [
            (frame.filename, frame.lineno)
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename[0] != "<"
            and not is_library_file(frame.filename)
            and frame.filename not in tilewright_files()
        ]
        cause = redact(f"{type(error).__name__}: {error}")
        if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
            user_frames.append((error.filename, error.lineno))
            cause = f"{type(error).__name__}: {error.msg}"
        elif isinstance(error, RefusedError):
            cause = str(error)
        elif isinstance(error, SystemExit):
            cause = f"it exits when imported. {_USE_MAIN_GUARD}"
        elif isinstance(error, ImportError) and "relative import" in cause:
            cause += ". Name a module of a package as package.module:name"
        where = "{}, line {}: ".format(*user_frames[-1]) if user_frames else ""
        raise RefusedError(f"Cannot load {location}: {where}{cause}") from None
    finally:
        _importing.reset(token)
