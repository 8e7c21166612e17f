"""Finds the files that a task names and the libraries that it refers to, by going through all that travels with it.

That covers compiled code, whose opens cannot be seen. A file counts if it exists when the job begins, and a parameter,
constant or literal names it, alone or joined to a named folder or to the code's own. But for a parameter, the name
needs a dot or a slash.

A library counts by its version, less a label such as +cpu, and only if both runs use it, so a job may move between CPUs
and GPUs. A version never refuses a job with nothing left to compute, and Tilewright's own never counts.
"""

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
from tilewright.tasks.usercode.environment_files import is_environment_file
from tilewright.tasks.usercode.inspection.bytecode import instructions, nested_code
from tilewright.tasks.usercode.shipping import Pickler

_MAX_PATH_LENGTH = 4096
_MAX_CANDIDATES = 10_000  # A larger collection of texts is data, and its files count as they are opened.
_MAX_FOLDERS = 32  # How many folders each candidate path is looked for in.
_UNTRACKED_LIBRARIES = {"__main__", "tilewright", "cloudpickle", *sys.stdlib_module_names}
# The libraries that `tw.backend` hands out.
_CPU_BACKEND = {"numpy", "scipy"}
_GPU_BACKEND = {"cupy", "cupyx"}


@dataclass(frozen=True)
class CodeUses:
    """The files and libraries that a task's code and parameters name."""

    files: frozenset[str] = frozenset()  # Existing files that a parameter, constant or literal names.
    secret_files: frozenset[str] = frozenset()  # The files that a `tw.Secret` may name, as absolute paths.
    libraries: frozenset[str] = frozenset()  # The names of top-level modules.
    uses_backend: bool = False  # Whether the code uses `tw.backend`.

    def libraries_on(self, *, gpu: bool) -> frozenset[str]:
        """The libraries that the task can use on a GPU worker, or on a CPU worker."""
        libraries = self.libraries
        if self.uses_backend:
            libraries |= _GPU_BACKEND if gpu else _CPU_BACKEND
        return libraries if gpu else libraries - _GPU_BACKEND


def survey_code(content: object, texts: Iterable[str], ignored: Collection[str], secrets: Iterable[str]) -> CodeUses:
    """Finds the files and libraries that are named in `content`, or in anything that is shipped with it.

    `texts` are the task's parameters, which may name a file in any way. The `ignored` paths never count.
    `secrets` are the values of its `tw.Secret` parameters.
    """
    surveyor = _Surveyor()
    surveyor.dump(content)
    existing = _existing_files((*texts, *surveyor.candidates), surveyor.source_files)
    # A file that this process has open for writing is taken for a log.
    logs = (file.path for file in psutil.Process().open_files() if file.mode != "r") if existing else ()
    excluded = {os.path.realpath(path) for path in (*ignored, *surveyor.source_files, *logs)}
    files = (path for path in existing if os.path.realpath(path) not in excluded)
    return CodeUses(
        files=frozenset(path for path in files if not is_environment_file(os.path.abspath(path))),
        secret_files=frozenset(os.path.abspath(os.path.expanduser(secret)) for secret in secrets),
        libraries=frozenset(surveyor.libraries - _UNTRACKED_LIBRARIES),
        uses_backend=surveyor.uses_backend,
    )


def _existing_files(texts: Iterable[str], source_files: Iterable[str]) -> list[str]:
    """The files that these texts name: by themselves, in a folder that another names, or beside a source file."""
    paths = {os.path.normpath(os.path.expanduser(text)) for text in texts if "\0" not in text}
    # Code joins paths, as in DIR / "gain.h5", or Path(__file__).parent / "gain.h5".
    folders = {path for path in paths if os.path.isdir(path)} | {os.path.dirname(file) for file in source_files}
    joined = {
        os.path.normpath(os.path.join(folder, path))
        for folder in sorted(folders - {"."})[:_MAX_FOLDERS]
        for path in paths
    }
    # One spelling of each file. The task's own come last, so that they win.
    spellings = {os.path.abspath(path): path for path in (*sorted(joined), *sorted(paths)) if os.path.isfile(path)}
    return list(spellings.values())


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions installed here, by their names as dependencies. A build's label, such as +cpu, is left out."""
    versions = {LIBRARY + name: _installed_version(name) for name in names}
    return {name: version.partition("+")[0] for name, version in versions.items() if version}


def _installed_version(module: str) -> str:
    """The versions of the distributions that provide a top-level module, or else its `__version__`, or else ""."""
    # Most distributions are named as their module is, and finding the others is slow.
    providers = list(importlib.metadata.distributions(name=module))[:1]
    if not providers:
        providers = [importlib.metadata.distribution(name) for name in _distributions().get(module, ())]
    versions = ", ".join(sorted({provider.version for provider in providers}))
    return versions or str(getattr(sys.modules.get(module), "__version__", ""))


_distributions = functools.cache(importlib.metadata.packages_distributions)


class _NullFile:
    """A file that discards what is written to it."""

    def write(self, data: object) -> None:
        """Discards the data."""


class _Surveyor(Pickler):
    """Pickles into nothing, and notes the paths and libraries among the objects on the way."""

    def __init__(self) -> None:
        super().__init__(_NullFile())
        self.candidates: set[str] = set()  # Texts that may be paths.
        self.source_files: set[str] = set()  # The files of the user's code, which its fingerprint covers.
        self.libraries: set[str] = set()
        self.uses_backend = False

    def persistent_id(self, obj: Any) -> str | None:
        """Inspects one object. `pickle` calls it for texts too, and skips the content unless it returns None."""
        if isinstance(obj, str | PurePath):
            self._note_text(str(obj))
            return "text" if isinstance(obj, PurePath) else None  # A path's parts are no paths of their own.
        if isinstance(obj, CodeType):
            self._note_code(obj)
        elif isinstance(obj, ModuleType) and not user_code.is_user_module(obj):
            self._note_library(obj.__name__)
        elif library := user_code.library_name(obj):
            self._note_library(library.module)
            if obj is backend:
                self.uses_backend = True
        return None

    def module_copy(self, namespace: Mapping[str, Any]) -> Any:
        self.source_files.add(str(namespace.get("__file__")))
        return super().module_copy(namespace)

    def _note_text(self, text: str) -> None:
        # Without a dot or a slash it is most likely the name of a variable.
        if len(text) < _MAX_PATH_LENGTH and ("." in text or "/" in text) and len(self.candidates) < _MAX_CANDIDATES:
            self.candidates.add(text)

    def _note_library(self, module: str) -> None:
        self.libraries.add(module.partition(".")[0])

    def _note_code(self, outermost: CodeType) -> None:
        """Notes the literal texts and the imports in a function's body."""
        self.source_files.add(outermost.co_filename)
        for code in nested_code(outermost):
            if "backend" in code.co_names:
                self.uses_backend = True
            for instruction in instructions(code):
                if instruction.name == "IMPORT_NAME" and instruction.argument:
                    if not user_code.is_user_package(instruction.argument.partition(".")[0]):
                        self._note_library(instruction.argument)
                elif instruction.name.endswith("_CONST"):
                    constant = instruction.argument
                    items = constant if isinstance(constant, tuple | frozenset) else [constant]
                    for item in items:
                        if isinstance(item, str):
                            self._note_text(item)
