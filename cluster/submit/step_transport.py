"""Carries steps to a cluster's head in such a way that they make the same job there as here."""

import contextlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.tasks.steps.builtin import BUILTINS
from tilewright.tasks.steps.step import ResolvedStep, Setting, Step, StepType, as_step
from tilewright.tasks.steps.task import Task
from tilewright.tasks.usercode import format_1
from tilewright.tasks.usercode.fingerprint import describe_code
from tilewright.tasks.usercode.shipped_files import ShippedPath, swapped
from tilewright.tasks.usercode.user_code import declares_a_task, is_library_file, is_library_module


@dataclass(frozen=True)
class Travelling:
    """A step with the files that its Path parameters name."""

    kind: StepType | str  # A built-in one goes by name.
    values: dict[str, Any]
    # The head has only a copy of the code, without the user's files and modules, and might describe it otherwise.
    code: "_Code | None" = None
    package: str | None = None  # The user's own, even if it is installed.

    @property
    def has_code(self) -> bool:
        """A built-in step may be given a model."""
        return not isinstance(self.kind, str) or callable(self.values.get("model"))

    def arrive(self) -> Step:
        if self.package:
            declares_a_task(self.package)
        kind = BUILTINS[self.kind] if isinstance(self.kind, str) else self.kind
        values = swapped(self.values, ShippedPath, ShippedPath.unpack)
        return _Described(kind, values, self.code) if self.code else Step(kind, values)


@dataclass(frozen=True)
class _Code:
    """A task's code, as the sender describes it."""

    digests: dict[str, str]
    format_1_digests: dict[str, str]
    format_1_files: dict[str, str | None]  # The content of the files that those include.


@dataclass(frozen=True, eq=False)
class _Described(Step):
    code: _Code

    def resolve(self, setting: Setting) -> ResolvedStep:
        resolved, code = super().resolve(setting), self.code
        if resolved.identity["code"] is None:  # The task has a version instead.
            return resolved
        if not format_1.is_identifying():
            return replace(resolved, identity={**resolved.identity, "code": code.digests})
        # Workers read the cluster's files. If those were not the sender's, the head described the code itself.
        if all(format_1.named_content(name) == content for name, content in code.format_1_files.items()):
            return replace(resolved, identity={**resolved.identity, "code": code.format_1_digests})
        return resolved


def depart(steps: Sequence[Step | StepType], inputs: Collection[str]) -> list[Travelling]:
    return [_depart(as_step(step), inputs) for step in steps]


def _depart(step: Step, inputs: Collection[str]) -> Travelling:
    kind, shipped = step.type, set()

    def read(path: Path) -> ShippedPath:
        shipped.add(path)
        return ShippedPath.read(path)

    if BUILTINS.get(kind.name) is kind:
        return Travelling(kind.name, swapped(step.values, Path, read))
    # A default may name a file here, or have an annotation that only the user's whole module can evaluate.
    given = {*step.values, *inputs}
    defaults = {name: p.default for name, p in kind.parameters.items() if p.default is not p.empty}
    filled = kind.step({name: value for name, value in defaults.items() if name not in given}).values
    values = swapped({**filled, **step.values}, Path, read)
    if not isinstance(kind, Task):
        return Travelling(kind, values)
    # A default that names a file is either shipped or overridden, so workers never look for it.
    swapped(kind.step(defaults).values, Path, shipped.add)
    code = None
    with contextlib.suppress(RefusedError):  # The head says the same, unless the task has a version.
        code = None if _has_own_binaries() else _describe(kind, shipped)
    return Travelling(kind, values, code, None if is_library_module(kind.__module__) else kind.__module__)


def _describe(task: Task, shipped: Collection[Path]) -> _Code:
    with format_1.identifying() as contents:
        earlier = describe_code(task.__wrapped__)
    files = {name: content for name, content in contents.items() if Path(name) not in shipped}
    return _Code(describe_code(task.__wrapped__), earlier, files)


def _has_own_binaries() -> bool:
    """Compiled modules of the user's are not shipped, and the cluster's may differ."""
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return any(file.endswith(tuple(EXTENSION_SUFFIXES)) and not is_library_file(file) for file in files)
