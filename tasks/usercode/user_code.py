"""Tells the user's code from installed libraries.

The user's code is fingerprinted by its content and shipped to workers. A library goes by its name, and workers import
it for themselves.
"""

import importlib.util
import site
import sys
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard, TypeVar

LOADED_BY_PATH = "__tilewright_by_path__"  # A global that marks a module as the user's, wherever its file lies.
SHIPPED_MODULES = "__tilewright_modules__"  # A key in the builtins of unpacked code: the modules that came with it.

_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib")), *site.getsitepackages())
]
# Bits of `type.__flags__`. A class that is written in Python is a heap type, and not immutable.
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9
# The globals that Python sets in a module, without their underscores.
_AUTOMATIC_GLOBALS = {
    *("name", "file", "package", "path", "doc", "spec", "loader", "cached"),
    *("builtins", "annotations", "warningregistry"),
}

_task_packages: set[str] = set()  # Top-level packages that declare a task without a version.

T = TypeVar("T")


class LibraryName(NamedTuple):
    """Where an installed library offers a function or class."""

    module: str
    name: str


def register_task_package(module: str) -> None:
    """Makes the package of a module that declares a task count as the user's own, even if it is installed."""
    _task_packages.add(module.partition(".")[0])


def repeat_until_no_imports(walk: Callable[[], T]) -> T:
    """Repeats a walk over the user's code until it imports nothing, and returns the last result.

    A module imported on the way may have added to a registry that the walk had already passed.
    """
    while True:
        module_count = len(sys.modules)
        result = walk()
        if len(sys.modules) == module_count:
            return result


def is_tilewright(module: object) -> bool:
    """Whether a module of this name is one of ours."""
    return str(module).partition(".")[0] == "tilewright"


@cache
def is_library_file(file: str) -> bool:
    """Whether a file belongs to the standard library or to an installed package."""
    path = Path(file).resolve()
    if not {"site-packages", "dist-packages"}.isdisjoint((*path.parts, *Path(file).parts)):
        return True
    return any(
        folder in _LIBRARY_FOLDERS or path.relative_to(folder).as_posix() in _files_installed_in(folder)
        for folder in (path, *path.parents)
    )


@cache
def _files_installed_in(folder: Path) -> frozenset[str]:
    """The files that `pip install --target` has put in a folder on the path, perhaps beside the user's own."""
    with suppress(OSError, ValueError):
        if any(Path(entry).resolve() == folder for entry in sys.path):
            rows = (row for record in folder.glob("*.dist-info/RECORD") for row in record.read_text().splitlines())
            return frozenset(row.rsplit(",", 2)[0] for row in rows)  # A row is "path,hash,size".
    return frozenset()


def _is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that workers import for themselves.

    A compiled module cannot be shipped, so it is a library even if the user wrote it.
    """
    name = str(namespace.get("__name__"))
    package = name.partition(".")[0]
    if name == "__main__" or LOADED_BY_PATH in namespace:
        return False
    if is_tilewright(name):
        return True
    file = namespace.get("__file__")
    if package in _task_packages:
        return str(file).endswith(tuple(EXTENSION_SUFFIXES))
    if isinstance(file, str):
        return is_library_file(file) or file.endswith(tuple(EXTENSION_SUFFIXES))
    if getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return True
    if folders := list(namespace.get("__path__") or ()):  # A namespace package.
        return all(map(is_library_file, folders))
    return package != name and is_library_module(package)


def is_library_module(name: object) -> bool:
    """Whether this is the name of a library's module that has been imported."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module is not None and _is_library_namespace(getattr(module, "__dict__", {}))


def is_user_module(value: object) -> TypeGuard[ModuleType]:
    """Whether a value is one of the user's modules."""
    return isinstance(value, ModuleType) and not _is_library_namespace(vars(value))


def is_user_package(name: str) -> bool:
    """Whether the top-level module of this name is the user's. It is not imported, as the driver may lack a GPU."""
    if name in sys.modules:
        return is_user_module(sys.modules[name])
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            namespace = {
                "__name__": name,
                "__file__": spec.origin if spec.has_location else None,
                "__path__": spec.submodule_search_locations,
                "__spec__": spec,
            }
            return not _is_library_namespace(namespace)
    return False


def library_name(value: object) -> LibraryName | None:
    """The module and the name under which an installed library offers this very object, if one does."""
    if isinstance(value, type):
        is_compiled = value.__flags__ & _IMMUTABLE_TYPE or not value.__flags__ & _HEAP_TYPE
        if is_compiled:
            return LibraryName(value.__module__, value.__qualname__)
    elif not callable(value):
        return None
    # The second module finds the likes of `random.random`, a method of a hidden instance.
    for module in (getattr(value, "__module__", None), type(getattr(value, "__self__", None)).__module__):
        for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
            if isinstance(module, str) and isinstance(name, str) and is_library_module(module):
                candidate: object = sys.modules[module]
                for part in name.split("."):
                    candidate = getattr(candidate, part, None)
                if candidate is value:
                    return LibraryName(module, name)
    return None


def is_user_class(value: object) -> TypeGuard[type]:
    """Whether a value is a class that no library offers by name."""
    return isinstance(value, type) and library_name(value) is None


def is_user_function(value: object) -> TypeGuard[FunctionType]:
    """Whether a value is a function that is defined in one of the user's modules."""
    # The globals decide, since `functools.wraps` copies `__module__` from one function to another.
    return (
        isinstance(value, FunctionType) and not _is_library_namespace(value.__globals__) and library_name(value) is None
    )


def is_single_dispatch(value: object) -> bool:
    """Whether a value was made by `functools.singledispatch`."""
    return isinstance(value, FunctionType) and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"


def shipped_modules(function: Any) -> dict[str, ModuleType]:
    """The user's modules that came with an unpacked function, for its import statements."""
    modules: dict[str, ModuleType] = function.__builtins__.get(SHIPPED_MODULES, {})
    return modules


def defined_globals(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What a module defines, sorted by name, without the entries that Python adds."""
    return {
        name: value
        for name, value in sorted(namespace.items())
        if not is_automatic_global(name) and name != LOADED_BY_PATH
    }


def is_automatic_global(name: str) -> bool:
    """Whether Python itself sets the global of this name."""
    return name.startswith("__") and name.strip("_") in _AUTOMATIC_GLOBALS
