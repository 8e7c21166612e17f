"""Makes steps portable to a cluster's head, in such a way that they make the same job there as here."""

import contextlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.tasks.analysis.infer.model_file import read_model_file
from tilewright.tasks.steps.builtin import BUILTINS
from tilewright.tasks.steps.step import ResolvedStep, Step, StepInput, StepType, as_step
from tilewright.tasks.steps.task import Task
from tilewright.tasks.usercode.identity import format_1
from tilewright.tasks.usercode.identity.fingerprint import describe_code
from tilewright.tasks.usercode.parameters import map_instances
from tilewright.tasks.usercode.shipped_files import ShippedPath
from tilewright.tasks.usercode.user_code import is_library_file, is_library_module, register_task_package


@dataclass(frozen=True)
class _Fingerprints:
    """The fingerprints of a task's code, as the sender computed them."""

    digests: dict[str, str]
    format_1_digests: dict[str, str]  # As checkpoint format 1 computed them.
    format_1_files: dict[str, str | None]  # The digest of each file that format 1 included, unless it is shipped.


@dataclass(frozen=True)
class PortableStep:
    """A step that can be pickled for another machine, with the files that its Path parameters name."""

    kind: StepType | str  # A built-in step goes by its name.
    values: dict[str, Any]  # Its parameters, with a ShippedPath for each Path.
    # The head has only a copy of the code, without the user's files and modules, so its own fingerprints might differ.
    fingerprints: _Fingerprints | None = None
    user_module: str | None = None  # The task's module, if it is the user's own, even an installed one.

    @property
    def has_code(self) -> bool:
        """Whether it carries the user's code: a task, or a model that was given to a built-in step."""
        return not isinstance(self.kind, str) or callable(self.values.get("model"))

    def to_step(self) -> Step:
        """Makes the step again on the head, and unpacks its files there."""
        if self.user_module:
            register_task_package(self.user_module)
        kind = BUILTINS[self.kind] if isinstance(self.kind, str) else self.kind
        values = map_instances(self.values, ShippedPath, ShippedPath.unpack)
        return _FingerprintedStep(kind, values, self.fingerprints) if self.fingerprints else Step(kind, values)


@dataclass(frozen=True, eq=False)
class _FingerprintedStep(Step):
    """A step whose identity has the sender's fingerprints of its code, in place of the head's."""

    fingerprints: _Fingerprints

    def resolve(self, step_input: StepInput) -> ResolvedStep:
        resolved = super().resolve(step_input)
        fingerprints = self.fingerprints
        if resolved.identity["code"] is None:  # The task has a version instead.
            return resolved
        if not format_1.is_active():
            return replace(resolved, identity={**resolved.identity, "code": fingerprints.digests})
        # Workers read the cluster's files. If those are not the sender's, the head's own fingerprints stand.
        if all(format_1.named_file_digest(name) == digest for name, digest in fingerprints.format_1_files.items()):
            return replace(resolved, identity={**resolved.identity, "code": fingerprints.format_1_digests})
        return resolved


def to_portable(steps: Sequence[Step | StepType], inputs: Collection[str]) -> list[PortableStep]:
    """Prepares steps to be sent. `inputs` names the parameters that the job's further input arrays fill."""
    return [_portable_step(as_step(step), inputs) for step in steps]


def _portable_step(step: Step, inputs: Collection[str]) -> PortableStep:
    kind = step.type
    shipped_paths: set[Path] = set()

    def ship(path: Path) -> ShippedPath:
        shipped_paths.add(path)
        return ShippedPath.read(path)

    if BUILTINS.get(kind.name) is kind:
        values = dict(step.values)
        if isinstance(model := values.get("model"), Path):  # Its weights may be in other files.
            values["model"] = read_model_file(model).shipped
        return PortableStep(kind.name, map_instances(values, Path, ship))
    # Defaults are filled in before sending. One may name a file here, or have an annotation that only the user's whole
    # module can evaluate.
    supplied = {*step.values, *inputs}
    defaults = {
        name: parameter.default
        for name, parameter in kind.parameters.items()
        if parameter.default is not parameter.empty
    }
    used_defaults = kind.step({name: value for name, value in defaults.items() if name not in supplied}).values
    values = map_instances({**used_defaults, **step.values}, Path, ship)
    if not isinstance(kind, Task):
        return PortableStep(kind, values)
    # A default that names a file is either shipped or overridden, so workers never look for it.
    map_instances(kind.step(defaults).values, Path, shipped_paths.add)
    fingerprints = None
    with contextlib.suppress(RefusedError):  # The head refuses likewise, unless the task has a version.
        if not _user_has_extension_modules():
            fingerprints = _compute_fingerprints(kind, shipped_paths)
    user_module = None if is_library_module(kind.__module__) else kind.__module__
    return PortableStep(kind, values, fingerprints, user_module)


def _compute_fingerprints(task: Task, shipped_paths: Collection[Path]) -> _Fingerprints:
    with format_1.activated() as file_digests:
        format_1_digests = describe_code(task.__wrapped__)
    unshipped_files = {name: digest for name, digest in file_digests.items() if Path(name) not in shipped_paths}
    return _Fingerprints(describe_code(task.__wrapped__), format_1_digests, unshipped_files)


def _user_has_extension_modules() -> bool:
    """Whether a compiled module of the user's is imported. Those are not shipped, and the cluster's may differ."""
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return any(file.endswith(tuple(EXTENSION_SUFFIXES)) and not is_library_file(file) for file in files)
