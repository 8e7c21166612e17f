"""The box of an array that a report's slices keep to."""

import numpy as np

from tilewright._report.slices import StageState
from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.regions import region_of
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.inputs.sources import describe_array
from tilewright.tasks.planning.option_values import parse_region


def asked_box(store: Store, region: str) -> Box | RefusedError:
    """The box of an output that the report's --region names, or why it names none."""
    try:
        array = describe_array(store, read_metadata(store))
        if 0 in array.shape:  # As is that of a table's checkpoint.
            return RefusedError("The output has no pixels to zoom to. Leave --region out.")
        return parse_region(region, array) or Box.whole(array.shape)
    except RefusedError as error:
        return error


def selected_box(record: JobRecord, state: StageState) -> Box:
    """The smallest box around what the job's --region and --mask select. Without those it is the whole array."""
    layout = state.layout
    if state.outside.all() or not state.outside.any():
        box = Box.whole(layout.shape)
    else:
        selected = ~state.outside.reshape(layout.grid)
        axes = set(range(selected.ndim))
        rows = [np.flatnonzero(selected.any(axis=tuple(axes - {axis}))).tolist() for axis in sorted(axes)]
        on_grid = Box(tuple(row[0] for row in rows), tuple(row[-1] + 1 for row in rows))
        box = on_grid.scaled(layout.stored_object_shape).clipped(layout.shape)
    # Whole chunks are computed. The region itself is closer, if it was recorded on the axes that the output has.
    region = region_of(record.identity)
    if region and len(region.shape) == len(layout.shape) and "axis order" not in record.identity:
        closer = region.overlap(box)
        if closer.size and closer.covering(layout.stored_object_shape) == box.covering(layout.stored_object_shape):
            return closer
    return box
