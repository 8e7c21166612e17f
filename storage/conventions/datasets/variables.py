"""A dataset as xarray reads it: which of its arrays are data variables, and what goes with their results."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import group_attributes, is_inner_path, read_document
from tilewright.storage.conventions.datasets.coordinates import (
    DimensionChanges,
    Resampling,
    add_copies,
    fixed_dimensions,
    regrid_coordinate,
)
from tilewright.storage.conventions.datasets.dataset import (
    GDAL_SIDECAR,
    gdal_sidecar,
    inherited_group_attributes,
    require_finished,
)
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.raw_array import (
    LARGE_BYTES,
    NoZarrTypeError,
    RawArray,
    referenced_arrays,
    with_references_to,
)
from tilewright.storage.stores.store import METADATA_FILES, Store

_GRID_MAPPING_ATTRIBUTES = {"grid_mapping_name", "crs_wkt", "spatial_ref"}
_ARRAY_REMAINS = {*METADATA_FILES, "c"}  # What shows a folder to be an array whose metadata is lost or damaged.
_BOUNDS_NAME = re.compile(r"(.+)_(bnds|bounds)")


@dataclass(frozen=True)
class Dataset:
    """A group whose arrays have named dimensions.

    An array is no data variable if it is named as a dimension, holds a CRS, or is referred to by `coordinates`,
    `bounds`, `climatology`, `grid_mapping`, `cell_measures` or `formula_terms`.
    """

    store: Store
    arrays: dict[str, RawArray]  # All that lie directly within it, by name.
    variables: list[str]  # Its data variables: the arrays that are no coordinates, bounds or grid mappings.
    groups: list[str]  # The groups within it, which xarray does not read as part of it.
    unstorable: list[str]  # A file's variables of records or lists, which Zarr cannot store.
    # The arrays that the output has small copies of. They are still treated so once they have grown large.
    copied_earlier: frozenset[str] = frozenset()

    def holds_measurements(self, name: str) -> bool:
        """Whether a variable has numbers to compute with, rather than text, dates, bounds or a single value."""
        array = self.arrays[name]
        is_dates = " since " in str(array.attributes.get("units"))
        bounded = _BOUNDS_NAME.fullmatch(name)
        is_bounds = bounded is not None and bounded[1] in array.dimensions
        return bool(array.dimensions) and array.numeric_bytes is not None and not is_dates and not is_bounds

    def carried(self, outputs: Mapping[str, OutputDescription]) -> dict[str, RawArray]:
        """The other arrays that are still true beside these outputs, by name and on their grid.

        Coordinates follow a dimension that is rescaled or cut. Data variables along one are left out, unless they are
        small and it is only cut.
        """
        changes = self._dimension_changes(outputs)
        carried = {}
        for name, array in self.arrays.items():
            own = [changes[dimension] for dimension in array.dimensions if dimension in changes]
            is_small = (array.numeric_bytes or 0) <= LARGE_BYTES or name in self.copied_earlier
            can_be_cut = is_small and all(each and each.axis.picks for each in own)
            if name in outputs or (name in self.variables and own and not can_be_cut):
                continue
            require_finished(array)
            if moved := regrid_coordinate(array, changes, self._dimensions_placed_by(name, outputs)):
                carried[name] = moved
        left_out = self.arrays.keys() - carried.keys() - outputs.keys()
        for name, array in carried.items():
            references = set(referenced_arrays(array.attributes))
            if references & left_out:
                carried[name] = replace(array, attributes=with_references_to(references - left_out, array.attributes))
        return carried

    def group_contents(self, outputs: Mapping[str, OutputDescription]) -> GroupContents:
        """The attributes and the copied arrays of a group in which jobs write these outputs, by name."""
        carried = self.carried(outputs)
        attributes = inherited_group_attributes(self.store, outputs.values())
        contents = GroupContents(with_references_to(carried, attributes), checks_copies=True)
        add_copies(contents, carried, next(iter(outputs.values())).metadata.layout.zarr_format)
        for name, output in outputs.items():
            contents.consolidate(name, output.metadata)
        if sidecar := gdal_sidecar(self.store, {name: name for name in (*outputs, *carried)}):
            contents.documents[GDAL_SIDECAR] = sidecar
        return contents

    def _dimensions_placed_by(self, mapping: str, outputs: Collection[str]) -> list[str]:
        """The dimensions of the source variable with the most of them, among those that name this grid mapping.

        If none names it, all the outputs' count, as for rioxarray's `spatial_ref`.
        """
        arrays = [self.arrays[name] for name in outputs]
        placed = [array for array in arrays if array.attributes.get("grid_mapping") == mapping]
        return max((array.dimensions for array in placed or arrays), key=len, default=[])

    def _dimension_changes(self, outputs: Mapping[str, OutputDescription]) -> DimensionChanges:
        """The dimensions that the outputs rescale, cut or add. Refuses outputs that disagree about one.

        One that they need whole and drop is not among them, since what lies along it is as true as before.
        """
        found: dict[str | None, tuple[str, Resampling | None, int]] = {}  # The first output with it; change; length.
        changes: DimensionChanges = {}
        for name, output in outputs.items():
            metadata, regrid = output.metadata, output.array.from_source
            for dimension, axis, length in zip(metadata.names or (), regrid.axes, metadata.layout.shape, strict=True):
                change = Resampling.of(axis, length)
                first, *expected = found.setdefault(dimension, (name, change, length))
                if expected != [change, length]:
                    raise RefusedError(
                        f"The results of {first} and {name} would not agree along {dimension}, so they cannot be in "
                        f"one dataset. Name the axes in the steps, or give one variable: {self.store.path(name)}."
                    )
                if not axis.is_unchanged:
                    changes[dimension] = change
            changes |= fixed_dimensions(self.arrays[name].dimensions, regrid)
        return changes


def find_dataset(store: Store) -> Dataset | None:
    """The dataset at a store, or None unless it is a group in which some array names its dimensions."""
    attributes = group_attributes(store)
    if attributes is None:
        return None
    names = _member_names(store)
    arrays, groups, unstorable = {}, [], []
    for name, array in zip(names, store.map(lambda name: _read_member(store, name), names), strict=True):
        if isinstance(array, NoZarrTypeError):
            unstorable.append(name)
        elif array:
            arrays[name] = array
        elif group_attributes(store.child(name)) is not None:
            groups.append(name)
        elif not store.listable or not _ARRAY_REMAINS.isdisjoint(store.names(name)):
            raise RefusedError(f"{store.path(name)} is a member of its group, but has no array metadata. Restore it.")
    if not any(array.dimensions for array in arrays.values()):
        return None
    _require_dimensions(arrays)

    not_data = set(str(attributes.get("coordinates", "")).split())
    for name, array in arrays.items():
        not_data.update(array.dimensions, set(referenced_arrays(array.attributes)) - {name})
        if not array.dimensions and not _GRID_MAPPING_ATTRIBUTES.isdisjoint(array.attributes):
            not_data.add(name)
    return Dataset(store, arrays, [name for name in arrays if name not in not_data], groups, unstorable)


def _read_member(group: Store, name: str) -> RawArray | NoZarrTypeError | None:
    try:
        return RawArray.read(group.child(name))
    except NoZarrTypeError as error:
        return error


def _member_names(store: Store) -> list[str]:
    """The names within a group. Consolidated metadata may be out of date, so it serves only where nothing else can."""
    if store.listable:
        names = set(store.names()).difference(METADATA_FILES)
    else:
        zarr3 = read_document(store, "zarr.json")
        listing = zarr3.get("consolidated_metadata") if zarr3 else read_document(store, ".zmetadata")
        entries = listing.get("metadata") if isinstance(listing, dict) else None
        if not isinstance(entries, dict):
            raise RefusedError(
                f"{store} is a Zarr group with no consolidated metadata, and a web server cannot be listed. "
                "Add the name of a variable to the URL."
            )
        names = {key.partition("/")[0] for key in entries}
    return sorted(filter(is_inner_path, names))


def _require_dimensions(arrays: Mapping[str, RawArray]) -> None:
    """Refuses arrays that xarray could not open together."""
    first_with: dict[str, RawArray] = {}
    for array in arrays.values():
        shape, dimensions = array.document["shape"], array.dimensions
        if not isinstance(shape, list) or not all(isinstance(length, int) for length in shape):
            raise RefusedError(f"The metadata of {array.store} has no valid shape. Restore it.")
        if len(dimensions) != len(shape) or not all(name and isinstance(name, str) for name in dimensions):
            raise RefusedError(
                f"{array.store} does not name its dimensions, so its group is no dataset that xarray opens. "
                "Add the name of one array to the path."
            )
        for dimension, length in array.lengths.items():
            first = first_with.setdefault(dimension, array)
            if first.lengths[dimension] != length:
                raise RefusedError(
                    f"{array.store} has length {length:,} along {dimension}, but {first.store} has "
                    f"{first.lengths[dimension]:,}. Mend the dataset, or add the name of one array to the path."
                )
