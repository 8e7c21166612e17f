"""Tells the user's code from installed libraries, and finds what a function of the user's refers to."""

import importlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeGuard, TypeVar

LOADED_BY_PATH = "__tilewright_by_path__"  # marks a module as the user's, wherever its file lies
SHIPPED_MODULES = "__tilewright_modules__"  # in the builtins of unpacked code: what it may import

_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib")), *site.getsitepackages())
]
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

_TASK_PACKAGES: set[str] = set()

T = TypeVar("T")


def declares_a_task(module: str) -> None:
    """Makes a module's package the user's own, even if it is installed."""
    _TASK_PACKAGES.add(module.partition(".")[0])


def after_its_imports(walk: Callable[[], T]) -> T:
    """Repeats a walk over the user's code until it imports nothing.

    A module imported on the way may have added to a registry that the walk had already passed.
    """
    while True:
        modules = len(sys.modules)
        result = walk()
        if len(sys.modules) == modules:
            return result


def is_tilewright(module: object) -> bool:
    """Whether a module of this name is one of ours."""
    return str(module).partition(".")[0] == "tilewright"


@cache
def is_library_file(file: str) -> bool:
    path = Path(file).resolve()
    return not {"site-packages", "dist-packages"}.isdisjoint((*path.parts, *Path(file).parts)) or any(
        folder in _LIBRARY_FOLDERS or path.relative_to(folder).as_posix() in _installed_in(folder)
        for folder in (path, *path.parents)
    )


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files that `pip install --target` has put there, perhaps beside the user's own."""
    with suppress(OSError, ValueError):
        if any(Path(entry).resolve() == folder for entry in sys.path):
            rows = (row for record in folder.glob("*.dist-info/RECORD") for row in record.read_text().splitlines())
            return frozenset(row.rsplit(",", 2)[0] for row in rows)
    return frozenset()


def _is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that workers import for themselves."""
    name = str(namespace.get("__name__"))
    top = name.partition(".")[0]
    if name == "__main__" or LOADED_BY_PATH in namespace:
        return False
    if is_tilewright(name):
        return True
    if top in _TASK_PACKAGES:
        return str(namespace.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    if isinstance(file := namespace.get("__file__"), str):
        return is_library_file(file) or file.endswith(tuple(EXTENSION_SUFFIXES))
    if getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return True
    if folders := list(namespace.get("__path__") or ()):
        return all(map(is_library_file, folders))
    return top != name and is_library_module(top)


def is_library_module(name: object) -> bool:
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module is not None and _is_library_namespace(getattr(module, "__dict__", {}))


def is_user_module(value: object) -> TypeGuard[ModuleType]:
    return isinstance(value, ModuleType) and not _is_library_namespace(vars(value))


def library_name(value: object) -> tuple[str, str] | None:
    """The module and the name under which an installed library offers this very object, if one does."""
    if isinstance(value, type):
        if value.__flags__ & _IMMUTABLE_TYPE or not value.__flags__ & _HEAP_TYPE:
            return value.__module__, value.__qualname__
    elif not callable(value):
        return None
    # The second module finds the likes of `random.random`, a method of a hidden instance.
    for module in (getattr(value, "__module__", None), type(getattr(value, "__self__", None)).__module__):
        for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
            if isinstance(module, str) and isinstance(name, str) and is_library_module(module):
                found: object = sys.modules[module]
                for part in name.split("."):
                    found = getattr(found, part, None)
                if found is value:
                    return module, name
    return None


def is_user_class(value: object) -> TypeGuard[type]:
    return isinstance(value, type) and library_name(value) is None


def is_user_function(value: object) -> TypeGuard[FunctionType]:
    # The globals decide, since `functools.wraps` copies `__module__` from one function to another.
    return (
        isinstance(value, FunctionType) and not _is_library_namespace(value.__globals__) and library_name(value) is None
    )


def is_single_dispatch(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"


def shipped_modules(function: Any) -> dict[str, ModuleType]:
    """The user's modules that came with an unpacked function, for its import statements."""
    modules: dict[str, ModuleType] = function.__builtins__.get(SHIPPED_MODULES, {})
    return modules


def contents(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What a module defines, without the entries that Python adds."""
    return {
        name: value for name, value in sorted(namespace.items()) if not _is_bookkeeping(name) and name != LOADED_BY_PATH
    }


def _is_bookkeeping(name: str) -> bool:
    """Whether Python itself sets the global of this name."""
    return name.startswith("__") and name.strip("_") in {
        *("name", "file", "package", "path", "doc", "spec", "loader", "cached"),
        *("builtins", "annotations", "warningregistry"),
    }


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def is_users(top: str) -> bool:
    """Whether a top-level module is the user's, without importing it: the driver may lack a GPU."""
    if top in sys.modules:
        return is_user_module(sys.modules[top])
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            file = spec.origin if spec.has_location else None
            folders = spec.submodule_search_locations
            return not _is_library_namespace({"__name__": top, "__file__": file, "__path__": folders, "__spec__": spec})
    return False
