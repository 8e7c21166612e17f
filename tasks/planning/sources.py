"""Opens the arrays that a job reads, refusing those that it cannot use."""

from dataclasses import replace
from typing import NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.metadata import AxisNames, Metadata, read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.marks import is_unfinished
from tilewright.storage.conventions.attributes import apply_image_conventions, is_categorical
from tilewright.storage.conventions.axes import axis_names, axis_types
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.geotiff import require_no_mask
from tilewright.storage.conventions.nodata import nodata_of, with_nodata
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.locations import Location, source_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.limits import require_limits
from tilewright.tasks.planning.option_values import parse_nodata


class OpenedArray(NamedTuple):
    """An array that a job reads, with its metadata and what that means."""

    source: Source
    metadata: Metadata  # After --nodata and an image's conventions, so it may differ from the stored one.
    description: ArrayDescription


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
    store, layout = source.store, source.layout
    metadata = apply_image_conventions(store, stored, image_axes)
    axes = image_axes or axis_names(store, metadata)
    labels = is_categorical(store, metadata)
    description = ArrayDescription(
        layout.shape, layout.dtype, axes, axis_types(store, axes), nodata_of(metadata), labels
    )
    require_no_mask(store, metadata.attributes, missing)
    if missing is not None:
        description = replace(description, nodata=parse_nodata(missing, description.dtype))
        metadata = with_nodata(metadata, description.nodata)
    return OpenedArray(source, metadata, description)
