"""Finds whether the code of a job's tasks, or what that code uses, has changed since its chunks were made."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tilewright.core.errors import none_if_invalid
from tilewright.storage.checkpoint.consent import DetectedChange, change_digest
from tilewright.storage.checkpoint.dependencies import WRITTEN, DependencyNotes, describe_conflicts
from tilewright.storage.checkpoint.job_identity import hash_secrets
from tilewright.storage.checkpoint.marks import listed_arrays, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.store import Store

_MAX_LISTED = 6  # Differences that one message spells out.
_STAKES = "Going on would mix the results of two versions in one output."


class RunOutputs:
    """All the outputs of one run. A file that the task writes for one of them is not an input of any."""

    def __init__(self, outputs: Callable[[], Iterable[Store]] = list) -> None:
        self._outputs = outputs
        self._written: set[str] | None = None

    def written_dependencies(self, *, afresh: bool = False) -> set[str]:
        """The names of the dependencies that any of the checkpoints notes as written. Cached, unless `afresh`."""
        if afresh or self._written is None:
            self._written = {name for store in self._outputs() for name in _written_dependencies(store)}
        return self._written


def _written_dependencies(output: Store) -> Iterator[str]:
    """The names of the dependencies that are noted as written in one output, which is an array or a group."""
    paths = listed_arrays(output)
    arrays = [output.child(path) for path in paths] if paths else [output]
    for array in arrays:
        if record := none_if_invalid(functools.partial(read_record, array)):
            dependencies = DependencyNotes(array, record.job_id).read()
            yield from (name for name, values in dependencies.values.items() if WRITTEN in values)


def code_change(store: Store, stored: JobRecord, wanted: JobRecord, run_outputs: RunOutputs) -> DetectedChange | None:
    """The new code between two records of the same job, or None if there is none.

    That covers the job's identity, and those of the files that its tasks have read which this machine sees.
    """
    dependencies = DependencyNotes(store, stored.job_id).read()
    dependencies.add_file_checksums()
    conflicts = {
        name: values
        for name, values in dependencies.conflicts(stored).items()
        if name not in run_outputs.written_dependencies()
    }
    if differences := stored.code_differences(wanted):
        return _new_code_change(differences, hash_secrets(wanted.identity, stored.salt), conflicts)
    return dependency_change(conflicts) if conflicts else None


def dependency_change(conflicts: Mapping[str, list[str]]) -> DetectedChange:
    """The new-code change for files or libraries that have each had several values."""
    return _new_code_change([], None, conflicts)


def _new_code_change(
    differences: Sequence[str], identity: object, conflicts: Mapping[str, list[str]]
) -> DetectedChange:
    """The change for these differences of identity and these dependencies. `identity` goes into its digest."""
    phrases = [*differences, *describe_conflicts(conflicts)]
    text = "; ".join(phrases[:_MAX_LISTED])
    if len(phrases) > _MAX_LISTED:
        text += f"; and {len(phrases) - _MAX_LISTED:,} more"
    return DetectedChange("new-code", text, _STAKES, change_digest(identity, conflicts), dict(conflicts))
