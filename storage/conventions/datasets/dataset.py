"""A variable of an xarray or GDAL store, and what must go with it: coordinates, their bounds, and the CRS."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from xml.etree import ElementTree

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document, group_attributes, is_inner_path
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import Regrid, without_grid
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, is_statistic, json_safe
from tilewright.storage.conventions.axes import axis_names, is_image_level
from tilewright.storage.conventions.datasets.coordinates import (
    add_copies,
    dimension_changes,
    fixed_dimensions,
    regrid_coordinate,
)
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE, masked_value
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.raw_array import RawArray, referenced_arrays, with_references_to
from tilewright.storage.stores.store import Store

GDAL_SIDECAR = "pam.aux.xml"


@dataclass(frozen=True)
class Variable:
    """A source that is an array with named dimensions, in a group that holds its coordinates."""

    store: Store  # The group's store.
    name: str  # The name of its result in the output. Unless it was renamed, the array has that name in the group.
    stored_name: str | None = field(default=None, kw_only=True)  # The array's name in the group, if it was renamed.
    companions: tuple[str, ...] = field(default=(), kw_only=True)  # Arrays to copy even if it does not refer to them.

    def renamed(self, name: str) -> Self:
        """The same variable, whose result has this name."""
        return replace(self, name=name, stored_name=self.stored_name or self.name)

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """A result's metadata without references to coordinates that a change of axes has left behind."""
        if regrid.fixed:  # What was the coordinate of a dimension is now a single value, and must be named.
            before = read_metadata(self.store.child(self.stored_name or self.name)).names or ()
            named = [*str(result.attributes.get("coordinates", "")).split(), *fixed_dimensions(before, regrid)]
            listed = " ".join(map(str, dict.fromkeys(named)))
            result = replace(result, attributes=result.attributes | {"coordinates": listed})
        return replace(result, attributes=with_references_to(self._coordinates(result, [], regrid), result.attributes))

    def group_contents(self, output: OutputDescription) -> GroupContents:
        """The attributes and coordinates of a group that has this output as its one variable."""
        result = output.metadata
        regrid = output.array.from_source
        attributes = inherited_group_attributes(self.store, [output])
        coordinates = self._coordinates(result, str(attributes.get("coordinates", "")).split(), regrid)
        contents = GroupContents(with_references_to(coordinates, attributes))
        add_copies(contents, coordinates, result.layout.zarr_format)
        contents.consolidate(self.name, result)
        if sidecar := gdal_sidecar(self.store, {self.stored_name or self.name: self.name}):
            contents.documents[GDAL_SIDECAR] = sidecar
        return contents

    def _coordinates(self, result: Metadata, group_coordinates: list[str], regrid: Regrid) -> dict[str, RawArray]:
        """The arrays that go with a result, by name and on its grid: coordinates, their bounds, and grid mappings.

        They are its companions, those that it refers to, directly or through one another, and those of
        `group_coordinates` that lie along its dimensions.
        """
        stored_name = self.stored_name or self.name
        source_names = read_metadata(self.store.child(stored_name)).names if regrid.changes else None
        changes = dimension_changes(source_names or (), result, regrid)
        own_references = [*map(str, result.names or ()), *referenced_arrays(result.attributes), *self.companions]
        coordinates: dict[str, RawArray] = {}
        queue = [*own_references, *group_coordinates]
        seen = {stored_name}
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
            require_finished(array)
            if changes:
                array = regrid_coordinate(array, changes, source_names or ())
                if array is None:
                    continue
            coordinates[name] = array
            queue += [*map(str, array.dimensions), *referenced_arrays(array.attributes)]
        return coordinates


@dataclass(frozen=True)
class LoneArray(Variable):
    """An array with no dataset around it, whose result is a variable all the same. Its `store` is the array's own."""

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """A result's metadata without references to other arrays, since its group has none."""
        return replace(result, attributes=with_references_to((), result.attributes))

    def group_contents(self, output: OutputDescription) -> GroupContents:
        """A group with nothing but this output."""
        contents = GroupContents({})
        contents.consolidate(self.name, output.metadata)
        return contents

    def as_variable(self, result: Metadata, regrid: Regrid) -> Metadata:
        """A result's metadata as xarray needs it: with a name for each axis, and the same values missing.

        Axes without names become dim_0, dim_1 and so on.
        """
        result, layout = self.drop_stale_references(result, regrid), result.layout
        if result.names and all(result.names):
            return result
        known = regrid.map_axes(axis_names(self.store, read_metadata(self.store)), lambda axis: axis.name)
        names = () if layout.scalar else tuple(name or f"dim_{axis}" for axis, name in enumerate(known))
        attributes = dict(result.attributes)
        if layout.zarr_format == 2:  # Once the axes have names, its fill value means missing.
            nodata = masked_value(replace(result, names=None))
            attributes.pop(FILL_VALUE_ATTRIBUTE, None)
            if nodata is not None:
                layout = replace(layout, fill=np.array(nodata).astype(layout.dtype).tobytes())
            elif not np.isnan(layout.fill_value):
                layout = replace(layout, fill=None)
        return Metadata(layout, names, attributes)


def inherited_group_attributes(group: Store, outputs: Collection[OutputDescription]) -> Document:
    """Those of a source group's attributes that are true of a group with these outputs."""
    keeps_statistics = all(output.array.source_values and not output.array.from_source.may_crop for output in outputs)
    attributes = {
        key: value
        for key, value in (group_attributes(group) or {}).items()
        if key not in (TILEWRIGHT_ATTRIBUTE, "multiscales", "ome")
        and not key.lower().startswith("_nczarr")
        and (keeps_statistics or not is_statistic(key))
    }
    grid_changes = any(output.array.from_source.changes for output in outputs)
    return json_safe(without_grid(attributes) if grid_changes else attributes)


def gdal_sidecar(group: Store, names: Mapping[str, str]) -> bytes | None:
    """GDAL's sidecar file with just the CRS of some variables, or None if the group's has none.

    `names` maps each one's name in the group to that in the output. GDAL keeps the CRS of several bands in that file,
    along with statistics.
    """
    root = read_gdal_sidecar(group)
    kept = ElementTree.Element(root.tag)
    for array in root.findall("Array"):
        path = array.get("name", "")
        for old, new in names.items():
            is_this_variable = f"/{old} " in f"{path} "  # More may follow the path, after a space.
            if is_this_variable and (reference_systems := array.findall("SRS")):
                renamed = f"{path} ".replace(f"/{old} ", f"/{new} ")[:-1]
                ElementTree.SubElement(kept, array.tag, array.attrib | {"name": renamed}).extend(reference_systems)
    return ElementTree.tostring(kept, encoding="unicode").encode() if len(kept) else None


def read_gdal_sidecar(group: Store) -> ElementTree.Element:
    """The content of a group's GDAL sidecar file, which is empty if it has none."""
    try:
        return ElementTree.fromstring(group.get(GDAL_SIDECAR) or b"<PAMDataset/>")
    except ElementTree.ParseError as error:
        raise RefusedError(f"{group.path(GDAL_SIDECAR)} is not valid XML ({error}). Restore that file.") from None


def require_finished(array: RawArray) -> None:
    """Refuses an array that another job has yet to finish."""
    mark = array.attributes.get(TILEWRIGHT_ATTRIBUTE)
    if isinstance(mark, dict) and mark.get("state") != "complete":
        raise RefusedError(f"{array.store} is the unfinished output of another job. Finish that job first.")


def find_variable(store: Store) -> Variable | None:
    """The variable at a store, or None unless it is an array with named dimensions in a group that is no image."""
    array = RawArray.read(store)
    if array is None or not array.dimensions or None in array.dimensions:
        return None
    group, name = store.split()
    if store.is_virtual and not group.is_virtual:  # A file is no member of the folder that it lies in.
        return None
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
                f"The result has {length:,} pixels along {name}, but in {group} that coordinate has "
                f"{coordinate_length:,}, so xarray could no longer open the group. Choose an output outside it."
            )
