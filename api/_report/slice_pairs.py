"""A report's slices of the result, each beside the source's at the same place."""

import os
from collections.abc import Iterator

from tilewright._report import slices
from tilewright._report.figures import slices_figure
from tilewright._report.markup import Html
from tilewright.core.errors import RefusedError, TilewrightError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Mask
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.axes import axis_names, axis_types, spatial_axes
from tilewright.storage.conventions.nodata import nodata_of
from tilewright.storage.locations import source_at
from tilewright.storage.outputs.unfinished_fill import with_true_fill
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.computation import SOURCE

_Readable = tuple[Store, Metadata]

_SIDE, _SMALL_SIDE = 768, 256  # Of a slice, alone and among several arrays.


def pairs(
    record: JobRecord,
    ledger: Ledger,
    layout: Layout,
    done: Mask,
    outside: Mask,
    failed: list[Box],
    labels: list[str],
    *,
    alone: bool,
) -> Iterator[Html]:
    source, result = _open_source(record, ledger.store, layout), open_result(ledger.store, layout)
    sides, side = {"Source": source, "Result": result}, _SIDE if alone else _SMALL_SIDE
    opened = {name: each for name, each in sides.items() if not isinstance(each, str)}
    if isinstance(source, str):
        spatial = (True,) * len(layout.shape) if isinstance(result, str) else _spatial(result)
    else:
        regrid = _regrid(record, source[1].layout, layout)
        spatial = regrid.carry(_spatial(source), lambda axis: False)
    at = slices.focus(ledger, layout, done & ~outside)
    for axes in slices.planes(layout.shape, spatial)[: None if alone else 1]:
        box = under = slices.window(at, axes, side, layout)
        beside = ""
        if not isinstance(source, str):
            under, box = slices.paired(box, at, axes, side, source[1].layout, regrid)
            beside = f" The source's is {_place(under, source[1].layout)}." * regrid.changes
        places = {"Source": (under, None), "Result": (box, slices.progress(box, layout, done, outside, failed))}
        read = {
            name: slices.read_slice(Source(store, metadata.layout), nodata_of(metadata), *places[name])
            for name, (store, metadata) in opened.items()
        }
        chunks = sum(part.chunks for part in read.values())
        caption = (
            f"{_whereabouts(box, layout, labels)}{beside} Stored values, from {chunks:,} chunk{'s' * (chunks != 1)}."
        )
        complex_ = any(metadata.layout.dtype.kind == "c" for _, metadata in opened.values())
        shown = {name: each if isinstance(each, str) else read[name] for name, each in sides.items()}
        yield slices_figure(shown, caption + " Complex numbers show as their magnitude." * complex_)


def open_result(store: Store, layout: Layout) -> _Readable | str:
    try:
        metadata = with_true_fill(read_metadata(store), layout)
    except RefusedError as error:
        return f"The result cannot be shown. {error}"
    same = metadata.layout.reads_like(layout)
    return (store, metadata) if same else "The result cannot be shown: its Zarr metadata is not this job's."


def _open_source(record: JobRecord, output: Store, layout: Layout) -> _Readable | str:
    """The source, or why it cannot be shown. It may have moved together with the output."""
    if not (place := record.sources.get(SOURCE)):
        return "This array was received, and has no source here."
    paths, problems = [place["path"]], []
    if not output.remote and "://" not in place["relative"]:
        paths.append(os.path.normpath(os.path.join(output.root, place["relative"])))
    expected = Layout.described(record.identity["inputs"][SOURCE]) if "axes" in (record.main or {}) else layout
    for path in paths:
        try:
            metadata = read_metadata(store := source_at(path))
            if (shape := metadata.layout.shape) != expected.shape:
                raise RefusedError(f"{store} has shape {format_shape(shape)}, not {format_shape(expected.shape)}.")
            return store, metadata
        except (TilewrightError, OSError) as error:
            problems.append(str(error))
    return f"The source cannot be shown. {problems[0]}"


def _regrid(record: JobRecord, source: Layout, result: Layout) -> Regrid:
    rows, rank = (record.main or {}).get("axes"), len(source.shape)
    return Regrid.decode(rows, rank, result.shape) if rows else Regrid.none(rank)


def _spatial(array: _Readable) -> tuple[bool, ...]:
    return spatial_axes(axis_types(array[0], axis_names(*array)))


def _place(box: Box, layout: Layout) -> str:
    index = ", ".join(str(a) if b - a == 1 else f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
    return f"[{index}] of {format_shape(layout.shape)}"


def _whereabouts(box: Box, layout: Layout, labels: list[str]) -> str:
    if layout.scalar:
        return "The array's one value."
    long = [label for label, n in zip(labels, box.shape, strict=True) if n > 1]
    ways = ", ".join(f"{label} {way}" for label, way in zip(long, ("down", "across")[2 - len(long) :], strict=True))
    return f"{_place(box, layout)}{': ' * bool(ways)}{ways}."
