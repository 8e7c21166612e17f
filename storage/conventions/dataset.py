"""A variable of an xarray or GDAL store, and what must go with it: coordinates, their bounds, and the CRS."""

import warnings
from dataclasses import dataclass, replace
from xml.etree import ElementTree

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document, group_attributes, is_inner_path
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import Regrid, without_grid
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, is_statistic, json_safe
from tilewright.storage.conventions.axes import is_image_level
from tilewright.storage.conventions.coordinates import DimensionChanges, Resampling, add_coordinate, regrid_coordinate
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.raw_array import REFERENCE_ATTRIBUTES, RawArray, referenced_arrays
from tilewright.storage.stores.store import Store

_GDAL_SIDECAR = "pam.aux.xml"


@dataclass(frozen=True)
class Variable:
    """A source that is an array with named dimensions, in a group that holds its coordinates."""

    store: Store  # The group's store.
    name: str  # The array's name in the group.

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """A result's metadata without references to coordinates that a change of axes has left behind."""
        available = self._coordinates(result, [], regrid)
        attributes = dict(result.attributes)
        for key in REFERENCE_ATTRIBUTES:
            if any(name not in available for name in referenced_arrays({key: attributes.get(key)})):
                del attributes[key]
        # Unlike the other references, the list of coordinates may be kept in part.
        listed = str(result.attributes.get("coordinates", "")).split()
        if kept := [name for name in listed if name in available]:
            attributes["coordinates"] = " ".join(kept)
        return replace(result, attributes=attributes)

    def group_contents(self, output: OutputDescription) -> GroupContents:
        """The attributes and coordinates of a group that has this output as its one variable."""
        result = output.metadata
        regrid = output.array.from_source
        attributes = self._inherited_group_attributes(keep_statistics=output.array.source_values)
        group_coordinates = str(attributes.pop("coordinates", "")).split()
        coordinates = self._coordinates(result, group_coordinates, regrid)
        if kept := [name for name in group_coordinates if name in coordinates]:
            attributes["coordinates"] = " ".join(kept)
        if regrid.changes:
            attributes = without_grid(attributes)

        contents = GroupContents(json_safe(attributes))
        for name, array in coordinates.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    add_coordinate(contents, name, array, result.layout.zarr_format)
            except (OSError, RefusedError):
                raise
            except Exception as error:  # zarr-python raises many kinds.
                raise RefusedError(f"Cannot read {array.store}, a coordinate of {self.name}: {error}") from None
        contents.consolidate(self.name, result)
        if sidecar := self._gdal_sidecar():
            contents.documents[_GDAL_SIDECAR] = sidecar
        return contents

    def _inherited_group_attributes(self, *, keep_statistics: bool) -> Document:
        """The source group's attributes, without those that describe how that group itself is stored."""
        return {
            key: value
            for key, value in (group_attributes(self.store) or {}).items()
            if key not in (TILEWRIGHT_ATTRIBUTE, "multiscales", "ome")
            and not key.lower().startswith("_nczarr")
            and (keep_statistics or not is_statistic(key))
        }

    def _coordinates(self, result: Metadata, group_coordinates: list[str], regrid: Regrid) -> dict[str, RawArray]:
        """The arrays that go with a result, by name and on its grid: coordinates, their bounds, and grid mappings.

        They are those that the result refers to, directly or through one another, and those of `group_coordinates`
        that lie along its dimensions.
        """
        changes = self._dimension_changes(result, regrid)
        own_references = [*map(str, result.names or ()), *referenced_arrays(result.attributes)]
        coordinates: dict[str, RawArray] = {}
        queue = [*own_references, *group_coordinates]
        seen = {self.name}
        for name in queue:  # It grows meanwhile.
            if name in seen or "/" in name or not is_inner_path(name):
                continue
            seen.add(name)
            array = RawArray.read(self.store.child(name))
            if array is None:
                continue
            only_the_groups = name in group_coordinates and name not in own_references
            if only_the_groups and not set(array.dimensions) <= set(result.names or ()):
                continue
            _require_finished(array)
            if changes:
                array = regrid_coordinate(array, changes)
                if array is None:
                    continue
            coordinates[name] = array
            queue += [*map(str, array.dimensions), *referenced_arrays(array.attributes)]
        return coordinates

    def _dimension_changes(self, result: Metadata, regrid: Regrid) -> DimensionChanges:
        """The dimensions that a job rescales, drops or adds."""
        if not regrid.changes:
            return {}
        source_names = read_metadata(self.store.child(self.name)).names or ()
        changes: DimensionChanges = dict.fromkeys(source_names)  # Each is gone, unless the result has it.
        for name, axis, length in zip(result.names or (), regrid.axes, result.layout.shape, strict=True):
            changes[name] = None if axis.origin is None else Resampling(axis.scale, length)
        return {name: change for name, change in changes.items() if change is None or change.scale != 1}

    def _gdal_sidecar(self) -> bytes | None:
        """GDAL's sidecar file with just this variable's CRS, or None if the source's has none.

        GDAL keeps the CRS of several bands in that file, along with statistics.
        """
        try:
            root = ElementTree.fromstring(self.store.get(_GDAL_SIDECAR) or b"<PAMDataset/>")
        except ElementTree.ParseError as error:
            path = self.store.path(_GDAL_SIDECAR)
            raise RefusedError(f"{path} is not valid XML ({error}). Restore that file.") from None
        kept = ElementTree.Element(root.tag)
        for array in root.findall("Array"):
            is_this_variable = f"/{self.name} " in f"{array.get('name')} "  # More may follow the path, after a space.
            reference_systems = array.findall("SRS")
            if is_this_variable and reference_systems:
                ElementTree.SubElement(kept, array.tag, array.attrib).extend(reference_systems)
        return ElementTree.tostring(kept, encoding="unicode").encode() if len(kept) else None


def _require_finished(coordinate: RawArray) -> None:
    """Refuses a coordinate that another job has yet to finish."""
    mark = coordinate.attributes.get(TILEWRIGHT_ATTRIBUTE)
    if isinstance(mark, dict) and mark.get("state") != "complete":
        raise RefusedError(f"{coordinate.store} is the unfinished output of another job. Finish that job first.")


def find_variable(store: Store) -> Variable | None:
    """The variable at a store, or None unless it is an array with named dimensions in a group that is no image."""
    array = RawArray.read(store)
    if array is None or not array.dimensions or None in array.dimensions:
        return None
    group, name = store.split()
    if not is_inner_path(name) or group_attributes(group, optional=True) is None:
        return None
    return None if is_image_level(store, len(array.dimensions)) else Variable(group, name)


def require_matching_coordinates(store: Store, result: Metadata) -> None:
    """Refuses an output within a group if a coordinate there has another length than the result along it.

    One such variable stops xarray from opening the whole group.
    """
    group, output_name = store.split()
    if not result.names or group_attributes(group, optional=True) is None:
        return
    for name, length in zip(result.names, result.layout.shape, strict=True):
        if not name or name == output_name or not is_inner_path(name):
            continue
        coordinate = RawArray.read(group.child(name))
        if coordinate is None or coordinate.dimensions != [name]:
            continue
        coordinate_length = coordinate.document["shape"][0]
        if coordinate_length != length:
            raise RefusedError(
                f"The result has {length:,} cells along {name}, but in {group} that coordinate has "
                f"{coordinate_length:,}, so xarray could no longer open the group. Choose an output outside it."
            )
