"""Opens the arrays that a job reads, refusing those that it cannot use."""

from dataclasses import replace
from typing import NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.metadata import AxisNames, Metadata, read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.marks import is_unfinished
from tilewright.storage.conventions.attributes import apply_image_conventions, has_flags, is_categorical
from tilewright.storage.conventions.axes import axis_names, is_image_level
from tilewright.storage.conventions.datasets.geotiff import require_no_mask
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.details import with_details
from tilewright.storage.conventions.grids.stated_grid import StatedGrid
from tilewright.storage.conventions.nodata import (
    as_stored,
    nodata_values,
    not_a_time,
    parse_nodata,
    with_exact_nodata,
    with_nodata,
)
from tilewright.storage.conventions.packing import packing_of
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.space import find_axis_types
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.locations import Location, source_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.limits import require_limits


class OpenedArray(NamedTuple):
    """An array that a job reads, with its metadata and what that means."""

    source: Source
    metadata: Metadata  # After --nodata and an image's conventions, so it may differ from the stored one.
    description: ArrayDescription
    placement: Placement | None = None  # That of its image, if --pixel-size has changed it.

    @property
    def grid(self) -> StatedGrid:
        """What it states about where its pixels lie."""
        return StatedGrid(self.source.store, self.description.shape, self.description.axes, self.metadata.attributes)

    def with_details(self, placement: Placement | None) -> "OpenedArray":
        """The array, with its channels' names and its pixels' sizes. `placement` is its image's, if it has one."""
        described = with_details(self.description, self.source.store, self.metadata, self.placement or placement)
        return self._replace(description=described)


def open_source(location: Location, output: Store, reading: Reading = DEFAULT_READING) -> tuple[Source, Metadata]:
    """Opens an array to read. Refuses one that overlaps the output, or is another job's unfinished output."""
    store = source_at(location, reading)
    metadata = read_metadata(store)
    require_limits(metadata.layout, str(store))
    if store.root == output.root:
        raise RefusedError(f"{store} is both the source and the output. Write to a new path.")
    if store.contains(output):
        raise RefusedError(f"The output {output} lies inside the source {store}. Put it beside the source.")
    if output.contains(store):
        raise RefusedError(f"The source {store} lies inside the output {output}. Choose an output of its own.")
    if is_unfinished(metadata):
        raise RefusedError(
            f"{store} is the unfinished output of another job, so parts of it are missing. "
            f"Finish that job first: `tilewright status {store}` shows how."
        )
    return Source(store, metadata.layout), metadata


def open_array(
    location: Location,
    output: Store,
    image_axes: AxisNames | None = None,
    missing: float | str | None = None,
    reading: Reading = DEFAULT_READING,
) -> OpenedArray:
    """Opens an array to read, and describes its axes and values. `missing` is what --nodata says."""
    source, stored = open_source(location, output, reading)
    metadata = apply_image_conventions(source.store, stored, image_axes)
    require_no_mask(source.store, metadata.attributes, missing)
    nodata = None if missing is None else parse_nodata(missing, metadata)
    description = describe_array(source.store, metadata, image_axes, nodata, reading)
    if nodata is not None:
        metadata = with_nodata(metadata, nodata)
    return OpenedArray(source, metadata if reading.format_1 else with_exact_nodata(metadata), description)


def describe_array(
    store: Store,
    metadata: Metadata,
    image_axes: AxisNames | None = None,
    nodata: tuple[float, ...] | None = None,
    reading: Reading = DEFAULT_READING,
) -> ArrayDescription:
    """What an array's metadata means. `nodata` takes the place of the no-data values that it states."""
    layout = metadata.layout
    axes = image_axes or axis_names(store, metadata)
    if nodata is None:
        nodata = nodata_values(metadata)
        if not nodata and not reading.format_1 and (unstated := not_a_time(metadata)) is not None:
            nodata = (unstated,)
    if not reading.format_1:
        nodata = tuple(as_stored(value, layout.dtype) for value in nodata)
    labels = is_categorical(store, metadata)
    types, knows_space = find_axis_types(store, axes, format_1=reading.format_1)
    description = ArrayDescription(
        layout.shape, layout.dtype, axes, types, next(iter(nodata), None), labels, knows_space=knows_space
    )
    if reading.format_1:
        return description
    packing = None if reading.stored_values else packing_of(metadata.attributes, layout.dtype, store)
    flags = has_flags(metadata.attributes) and not (packing and packing.is_scaled)
    is_variable = bool(metadata.names and all(metadata.names)) and not is_image_level(store, len(axes))
    return replace(description, packing=packing, more_nodata=nodata[1:], flags=flags, is_variable=is_variable)
