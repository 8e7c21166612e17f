"""Finds the files that a task names and the libraries that it refers to, by going through all that travels with it."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

import psutil

from tilewright.storage.checkpoint.dependencies import LIBRARY
from tilewright.tasks.compute.arrays import backend
from tilewright.tasks.usercode import user_code
from tilewright.tasks.usercode.bytecode import instructions
from tilewright.tasks.usercode.environment_files import is_environment_file
from tilewright.tasks.usercode.shipping import Pickler

_LONGEST_PATH = 4096
_MOST_NAMES = 10_000  # A larger collection of texts is data, and its files count as they are opened.
_MOST_FOLDERS = 32
_NOT_COUNTED = {"__main__", "tilewright", "cloudpickle", *sys.stdlib_module_names}
_CPU_BACKEND, _GPU_BACKEND = {"numpy", "scipy"}, {"cupy", "cupyx"}


@dataclass(frozen=True)
class CodeUses:
    files: frozenset[str] = frozenset()  # Existing ones that a parameter, constant or literal names.
    secret_files: frozenset[str] = frozenset()  # Those that a `tw.Secret` names, as absolute paths.
    libraries: frozenset[str] = frozenset()  # Top-level modules.
    backend: bool = False  # Whether it uses `tw.backend`.

    def libraries_on(self, *, gpu: bool) -> frozenset[str]:
        """Those that it can use on a kind of device."""
        if gpu:
            return self.libraries | (_GPU_BACKEND if self.backend else set())
        return (self.libraries | (_CPU_BACKEND if self.backend else set())) - _GPU_BACKEND


def survey(content: object, texts: Iterable[str], ignored: Collection[str], secrets: Iterable[str]) -> CodeUses:
    """`texts` are the task's parameters, which may name a file in any way. The `ignored` paths never count."""
    surveyor = _Surveyor()
    surveyor.dump(content)
    names = {os.path.normpath(os.path.expanduser(name)) for name in (*texts, *surveyor.names) if "\0" not in name}
    # Code joins paths, as in DIR / "gain.h5", or Path(__file__).parent / "gain.h5".
    folders = {name for name in names if os.path.isdir(name)} | {os.path.dirname(file) for file in surveyor.modules}
    joined = {
        os.path.normpath(os.path.join(folder, name))
        for folder in sorted(folders - {"."})[:_MOST_FOLDERS]
        for name in names
    }
    # One spelling of each, and the task's own if it has one.
    existing = {os.path.abspath(name): name for name in (*sorted(joined), *sorted(names)) if os.path.isfile(name)}
    logs = (file.path for file in psutil.Process().open_files() if file.mode != "r") if existing else ()
    left_out = {os.path.realpath(path) for path in (*ignored, *surveyor.modules, *logs)}
    files = (name for name in existing.values() if os.path.realpath(name) not in left_out)
    return CodeUses(
        frozenset(name for name in files if not is_environment_file(os.path.abspath(name))),
        frozenset(os.path.abspath(os.path.expanduser(secret)) for secret in secrets),
        frozenset(surveyor.libraries - _NOT_COUNTED),
        surveyor.backend,
    )


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions installed here, by their names as dependencies. A build's label, such as +cpu, is left out."""
    versions = {LIBRARY + name: _version(name) for name in names}
    return {name: version.partition("+")[0] for name, version in versions.items() if version}


def _version(module: str) -> str:
    """Most distributions are named as their module is, and finding the others is slow."""
    found = list(importlib.metadata.distributions(name=module))[:1] or [
        importlib.metadata.distribution(name) for name in _distributions().get(module, ())
    ]
    return ", ".join(sorted({each.version for each in found})) or str(
        getattr(sys.modules.get(module), "__version__", "")
    )


_distributions = functools.cache(importlib.metadata.packages_distributions)


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Surveyor(Pickler):
    """Pickles into nothing, and looks at each object on the way."""

    def __init__(self) -> None:
        super().__init__(_Nowhere())
        self.names: set[str] = set()
        self.modules: set[str] = set()  # The files of the user's code, which counts by what it says.
        self.libraries: set[str] = set()
        self.backend = False

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, str | PurePath):
            self._note_text(str(obj))
            return "text" if isinstance(obj, PurePath) else None  # Its parts are no names of their own.
        if isinstance(obj, CodeType):
            self._note_code(obj)
        elif isinstance(obj, ModuleType) and not user_code.is_user_module(obj):
            self._note_library(obj.__name__)
        elif name := user_code.library_name(obj):
            self._note_library(name[0])
            self.backend |= obj is backend
        return None

    def module(self, namespace: Mapping[str, Any]) -> Any:
        self.modules.add(str(namespace.get("__file__")))
        return super().module(namespace)

    def _note_text(self, text: str) -> None:
        # Without a dot or a slash it is most likely the name of a variable.
        if len(text) < _LONGEST_PATH and ("." in text or "/" in text) and len(self.names) < _MOST_NAMES:
            self.names.add(text)

    def _note_library(self, module: str) -> None:
        self.libraries.add(module.partition(".")[0])

    def _note_code(self, outermost: CodeType) -> None:
        self.modules.add(outermost.co_filename)
        for code in user_code.nested_code(outermost):
            self.backend |= "backend" in code.co_names
            for instruction in instructions(code):
                if instruction.name == "IMPORT_NAME" and instruction.argument:
                    if not user_code.is_users(instruction.argument.partition(".")[0]):
                        self._note_library(instruction.argument)
                elif instruction.name.endswith("_CONST"):
                    constant = instruction.argument
                    for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
                        if isinstance(text, str):
                            self._note_text(text)
