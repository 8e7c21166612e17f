"""A report's slices of the result, each beside the source's slice at the same place."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright._report import slices
from tilewright._report.figures import slices_figure
from tilewright._report.markup import Html
from tilewright._report.slices import Slice, StageState
from tilewright.core.errors import RefusedError, TilewrightError
from tilewright.core.formatting import format_shape, plural
from tilewright.core.grid import Box
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.axes import axis_names, spatial_axes
from tilewright.storage.conventions.space import find_axis_types
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import source_at
from tilewright.storage.outputs.unfinished_fill import with_true_fill
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.planning.inputs.sources import describe_array

# The longest side of a slice, in pixels: for a report's only array, and for one of several.
_LARGE_SIDE = 768
_SMALL_SIDE = 256
# These may rotate or shear, which a job's record does not say. Then no slice of the source lies under the result's.
_WARPING_STEPS = ("affine", "deskew")


class OpenArray(NamedTuple):
    """An array whose metadata has been read, and whose values can be shown."""

    store: Store
    metadata: Metadata


def slice_pairs(
    record: JobRecord, state: StageState, labels: list[str], zoom: Box, *, only_array: bool
) -> Iterator[Html]:
    """A figure of the source and the result for each plane shown of `zoom`. One of several arrays gets just one."""
    layout = state.layout
    source = _open_source(record, state.ledger.store, layout)
    result = open_result(state.ledger.store, layout)
    is_complex = any(
        array.metadata.layout.dtype.kind == "c" for array in (source, result) if isinstance(array, OpenArray)
    )
    if isinstance(source, OpenArray):
        regrid = _recorded_regrid(record, source.metadata.layout, layout)
        is_spatial = regrid.map_axes(_spatial_flags(source), lambda axis: False)
    elif isinstance(result, OpenArray):
        is_spatial = _spatial_flags(result)
    else:
        is_spatial = (True,) * len(layout.shape)

    is_warped = any(name.partition(" ")[0] in _WARPING_STEPS for name in record.identity["steps"])
    focus = slices.choose_focus(state, zoom)
    planes = slices.choose_planes(zoom.shape, is_spatial)
    side = _LARGE_SIDE if only_array else _SMALL_SIDE
    for axes in planes if only_array else planes[:1]:
        source_box = result_box = slices.window_around(focus, axes, side, layout, zoom)
        source_sentence = ""
        if isinstance(source, OpenArray):
            source_layout = source.metadata.layout
            source_box, result_box = slices.pair_windows(result_box, focus, axes, side, source_layout, regrid)
            if regrid.changes:
                source_sentence = f" The source's is {_format_window(source_box, source_layout)}."
        source_side = _read(source, source_box, None)
        result_side = _read(result, result_box, slices.result_kinds(result_box, state))
        backdrop = None
        if isinstance(source_side, Slice):
            if _has_labels(result_side) and not _has_labels(source_side) and not is_warped:
                backdrop = slices.under_result(source_side, source_box, result_box, regrid)
            source_side = source_side.rearranged(regrid.permute)  # The same way round as the result's.
        sides = {"Source": source_side, "Result": result_side}
        chunks = sum(shown.chunks_read for shown in sides.values() if isinstance(shown, Slice))
        caption = _describe_window(result_box, layout, labels) + source_sentence
        caption += f" Stored values, from {chunks:,} {plural(chunks, 'chunk')}."
        if is_complex:
            caption += " Complex numbers show as their magnitude."
        yield slices_figure(sides, caption, backdrop)


def _has_labels(side: Slice | str) -> bool:
    return isinstance(side, Slice) and side.labels is not None


def open_result(store: Store, layout: Layout) -> OpenArray | str:
    """The job's result, or a sentence that says why it cannot be shown."""
    try:
        metadata = with_true_fill(read_metadata(store), layout)
    except RefusedError as error:
        return f"The result cannot be shown. {error}"
    if not metadata.layout.reads_like(layout):
        return "The result cannot be shown: its Zarr metadata is not this job's."
    return OpenArray(store, metadata)


def _open_source(record: JobRecord, output: Store, layout: Layout) -> OpenArray | str:
    """The job's source, or a sentence that says why it cannot be shown. It may have moved together with the output."""
    location = record.sources.get(SOURCE)
    if not location:
        return "This array was received, and has no source here."
    paths = [location["path"]]
    if not output.remote and "://" not in location["relative"]:
        paths.append(os.path.normpath(os.path.join(output.root, location["relative"])))
    expected = (
        Layout.from_description(record.identity["inputs"][SOURCE]) if "axes" in (record.main_stage or {}) else layout
    )
    problems = []
    for path in paths:
        try:
            store = source_at(path, Reading(format_1=record.began_in_format_1))
            metadata = read_metadata(store)
            shape = metadata.layout.shape
            if shape != expected.shape:
                raise RefusedError(f"{store} has shape {format_shape(shape)}, not {format_shape(expected.shape)}.")
            return OpenArray(store, metadata)
        except (TilewrightError, OSError) as error:
            problems.append(str(error))
    return f"The source cannot be shown. {problems[0]}"


def _read(array: OpenArray | str, box: Box, kinds: NDArray[np.uint8] | None) -> Slice | str:
    """A slice of an array. For one that cannot be shown, the reason is passed on."""
    if isinstance(array, str):
        return array
    try:
        description = describe_array(array.store, array.metadata)
    except RefusedError as error:
        return str(error)
    return slices.read_slice(Source(array.store, array.metadata.layout), description, box, kinds)


def _recorded_regrid(record: JobRecord, source: Layout, result: Layout) -> Regrid:
    """How the result's axes relate to the source's."""
    encoded = (record.main_stage or {}).get("axes")
    rank = len(source.shape)
    return Regrid.decode(encoded, rank, result.shape) if encoded else Regrid.identity(rank)


def _spatial_flags(array: OpenArray) -> tuple[bool, ...]:
    """For each axis of an array, whether it is spatial."""
    return spatial_axes(find_axis_types(array.store, axis_names(array.store, array.metadata)).types)


def _format_window(box: Box, layout: Layout) -> str:
    """A box as a NumPy index with the array's shape, such as "[8, 0:12, 0:20] of 16,12,20"."""
    bounds = zip(box.start, box.stop, strict=True)
    index = ", ".join(str(start) if stop - start == 1 else f"{start}:{stop}" for start, stop in bounds)
    return f"[{index}] of {format_shape(layout.shape)}"


def _describe_window(box: Box, layout: Layout, labels: list[str]) -> str:
    """A sentence that says where a slice is, and which way its axes run in the picture."""
    if layout.scalar:
        return "The array's one value."
    drawn = [label for label, length in zip(labels, box.shape, strict=True) if length > 1]
    if not drawn:
        return f"{_format_window(box, layout)}."
    directions = f"{drawn[0]} across" if len(drawn) == 1 else f"{drawn[0]} down, {drawn[1]} across"
    return f"{_format_window(box, layout)}: {directions}."
