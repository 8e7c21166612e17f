"""Finds whether the code of a job's tasks, or what that code uses, has changed since its chunks were made."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tilewright.core.errors import if_sound
from tilewright.storage.checkpoint.consent import Change, digest_of
from tilewright.storage.checkpoint.dependencies import WRITTEN, DependencyNotes, describe_conflicts
from tilewright.storage.checkpoint.job_identity import hash_secrets
from tilewright.storage.checkpoint.marks import listed_arrays, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.store import Store

_LISTED = 6
_STAKES = "Going on would mix the results of two versions in one output."


class Siblings:
    """The outputs of one run. A file that the task writes for one of them is its own for all."""

    def __init__(self, outputs: Callable[[], Iterable[Store]] = list) -> None:
        self._outputs = outputs
        self._written: set[str] | None = None

    def written(self, *, afresh: bool = False) -> set[str]:
        """The names of the dependencies that any of their checkpoints notes as written."""
        if afresh or self._written is None:
            self._written = {name for store in self._outputs() for name in _written_for(store)}
        return self._written


def _written_for(output: Store) -> Iterator[str]:
    for array in [output.child(path) for path in listed_arrays(output) or ()] or [output]:
        if record := if_sound(functools.partial(read_record, array)):
            noted = DependencyNotes(array, record.job_id).read()
            yield from (name for name, values in noted.values.items() if WRITTEN in values)


def code_change(store: Store, found: JobRecord, wanted: JobRecord, siblings: Siblings) -> Change | None:
    """What differs in the identity of the same job, and in the files that its tasks have read and this machine sees."""
    dependencies = DependencyNotes(store, found.job_id).read()
    dependencies.look_at_files()
    conflicts = {name: each for name, each in dependencies.conflicts(found).items() if name not in siblings.written()}
    if differences := found.code_differences(wanted):
        return _change(differences, hash_secrets(wanted.identity, found.salt), conflicts)
    return dependency_change(conflicts) if conflicts else None


def dependency_change(conflicts: Mapping[str, list[str]]) -> Change:
    """For files or libraries that have had these values."""
    return _change([], None, conflicts)


def _change(differences: Sequence[str], identity: object, conflicts: Mapping[str, list[str]]) -> Change:
    words = [*differences, *describe_conflicts(conflicts)]
    text = "; ".join(words[:_LISTED]) + (f"; and {len(words) - _LISTED:,} more" if len(words) > _LISTED else "")
    return Change("new-code", text, _STAKES, digest_of(identity, conflicts), dict(conflicts))
