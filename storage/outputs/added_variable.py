"""A result that `--name` adds to the dataset that another job wrote.

It is refused if it has another Zarr format, another length along a dimension, or other values in a coordinate.
"""

from dataclasses import dataclass, field, fields
from xml.etree import ElementTree

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import group_format, is_inner_path
from tilewright.storage.checkpoint.marks import listed_arrays, mark_of
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.datasets.dataset import GDAL_SIDECAR, read_gdal_sidecar
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.raw_array import RawArray, read_array_if_valid
from tilewright.storage.outputs import consolidated
from tilewright.storage.outputs.output import Output
from tilewright.storage.outputs.overwriting.added_arrays import same_coordinate
from tilewright.storage.stores.staging import CHECKPOINT, Staging
from tilewright.storage.stores.store import ABSENT, SIBLING_PREFIX, Store

ADDED = f"{CHECKPOINT}/added"  # An empty file, by which the array counts as part of the output around it.


@dataclass(frozen=True)
class AddedVariable(Output):
    """An output array beside the variables of another job. It adds to their group, and changes nothing there."""

    # What a group with this variable alone would hold.
    contents: GroupContents = field(default_factory=lambda: GroupContents({}))

    @classmethod
    def of(cls, output: Output, contents: GroupContents) -> "AddedVariable":
        """The output as an addition to the group around it. Refuses one that does not fit what is there."""
        group, name = output.store.split()
        _require_fitting(group, name, contents.arrays(group))
        return cls(**{each.name: getattr(output, each.name) for each in fields(output)}, contents=contents)

    def mark(self, staging: Staging, record: JobRecord, *, complete: bool) -> None:
        """Gives the group what it lacks of the array's coordinates, and has the array listed, before the mark."""
        group, own_name = self.store.split()
        if self.store.version(ADDED) == ABSENT:
            staging.put(ADDED, b"")
        files: dict[str, dict[str, bytes]] = {}
        for path, data in (self.contents.consolidated or {}).items():
            name, _, key = path.partition("/")
            files.setdefault(name, {})[key] = data
        for name in files:
            if name != own_name and read_array_if_valid(group.child(name)) is None:
                self._copy(staging, name)
        self._add_to_sidecar(staging, group)
        super().mark(staging, record, complete=complete)
        consolidated.enter(staging, {group.child(name): documents for name, documents in files.items()})
        consolidated.refresh(staging)

    def _copy(self, staging: Staging, name: str) -> None:
        """Writes a coordinate. Its metadata comes last, so that one which is there is whole."""
        for key, read in self.contents.chunks.items():
            if key.startswith(f"{name}/") and (data := read()) is not None:
                staging.put(SIBLING_PREFIX + key, data)
        for key, data in self.contents.documents.items():
            if key.startswith(f"{name}/"):
                staging.put(SIBLING_PREFIX + key, data)

    def _add_to_sidecar(self, staging: Staging, group: Store) -> None:
        """Adds the array's CRS to GDAL's sidecar file, if it was in the source's."""
        if own := self.contents.documents.get(GDAL_SIDECAR):
            root = read_gdal_sidecar(group)
            known = {entry.get("name") for entry in root}
            if new := [entry for entry in ElementTree.fromstring(own) if entry.get("name") not in known]:
                root.extend(new)
                staging.put(SIBLING_PREFIX + GDAL_SIDECAR, ElementTree.tostring(root, encoding="unicode").encode())


def added_variables(group: Store) -> list[str]:
    """The names of the variables that further jobs have added to a job's dataset."""
    mark = mark_of(group)
    if not group.listable or ("coordinates" not in mark and len(mark["arrays"]) > 1):  # It is no dataset.
        return []
    others = sorted(set(group.names()).difference(mark["arrays"], mark.get("coordinates", ())))
    return [name for name in others if is_inner_path(name) and group.version(f"{name}/{ADDED}") != ABSENT]


def _require_fitting(group: Store, name: str, new: dict[str, RawArray]) -> None:
    """Refuses a variable, given with its coordinates, that would hide or contradict anything in the group."""

    def refusal(reason: str, remedy: str = "Choose another output") -> RefusedError:
        held = ", ".join(listed_arrays(group) or ())
        return RefusedError(f"{name} cannot be added to {group}, which holds {held}: {reason}. {remedy}.")

    zarr_format = group_format(group)
    if new[name].document["zarr_format"] != zarr_format:
        raise refusal(f"that has Zarr format {zarr_format}", f"Add --zarr-format {zarr_format}")
    lengths = {dimension: length for array in new.values() for dimension, length in array.lengths.items()}
    for other in sorted(filter(is_inner_path, group.names())):
        old = read_array_if_valid(group.child(other))
        if old is None or (other == name and "state" in mark_of(old.store)):  # Its own is up to the job's record.
            continue
        if other == name or name in old.lengths:
            raise refusal("an array or a dimension there has that name", "Choose another --name")
        for dimension, length in old.lengths.items():
            if lengths.get(dimension, length) != length:
                raise refusal(f"its {dimension} would have length {lengths[dimension]:,}, and that has {length:,}")
        if other in new and not (old.dimensions == new[other].dimensions and same_coordinate(old, new[other])):
            raise refusal(f"its coordinate {other} differs from the one there")
