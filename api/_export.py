"""`export`, which writes an array as one TIFF file for programs that do not read Zarr."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np
from numpy.typing import NDArray

from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.signals import suspending
from tilewright.core.control import SuspendControl
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, refusing_unreadable, without_own_frames
from tilewright.core.formatting import format_bytes, format_first_few, plural
from tilewright.core.grid import Box
from tilewright.core.result import Counts, OutputResult, Result, StageResult
from tilewright.core.validation import parse_choice
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.axes import find_image_level
from tilewright.storage.conventions.images.ome import find_images
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.export.cog import Cog
from tilewright.storage.export.destination import Destination
from tilewright.storage.export.file_format import FileFormat
from tilewright.storage.export.georeference import is_georeferenced
from tilewright.storage.export.image import Image, import_library
from tilewright.storage.export.ome_tiff import OmeTiff
from tilewright.storage.export.reader import BoxReader, changed_error
from tilewright.storage.export.writer import Exporter
from tilewright.storage.locations import Location, source_at, store_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.downsampling import DownsampleMethod, downsampling
from tilewright.tasks.analysis.pyramid import pyramid_method as choose_method
from tilewright.tasks.compute.context import Context
from tilewright.tasks.planning.array_pairs import ArrayPair, input_for
from tilewright.tasks.planning.inputs.sources import open_array
from tilewright.tasks.planning.option_values import parse_region
from tilewright.tasks.planning.options import Region

log = logging.getLogger(__name__)

ExportFormat = Literal["ome-tiff", "cog"]

_OME_SUFFIXES = (".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf2", ".ome.tf8")
_TIFF_SUFFIXES = (".tif", ".tiff")


@without_own_frames
def export(
    source: Location,
    file: Location,
    *,
    region: Region | None = None,
    format: ExportFormat | None = None,
    pyramid_method: DownsampleMethod | None = None,
    nodata: float | str | None = None,
    crs: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Result:
    """Writes an array as a pyramidal OME-TIFF or a Cloud-Optimized GeoTIFF. The file appears only once it is whole.

    region: the box to write, such as "0:64,:,100:200", "z=0:64" or `np.s_[:64]`. By default the whole array.
    format: by default "cog" for a georeferenced source, unless the name ends in .ome.tif, and otherwise "ome-tiff".
    pyramid_method: how lower resolutions are made. By default the mode of labels, and otherwise the mean.
    nodata: the value of missing pixels, or "none", in place of the source's.
    crs: a GeoTIFF's CRS, in place of the source's: a code such as "EPSG:4326", WKT or a PROJ string.

    Returns only if the file is written. Otherwise raises RefusedError, FailedError or SuspendedError.

    For a plate, give the path of one image. An unfinished output is refused. The file has tiles of up to 512 x 512, and
    is BigTIFF if need be. A killed export leaves a folder `.tilewright-export-*` beside it, which the next export to
    that name removes.
    """
    request = _Request(
        source=source,
        file=_local_file(file),
        name=os.path.basename(file).lower(),
        region=region,
        format=parse_choice("--format", format, get_args(ExportFormat)),
        method=parse_choice("--pyramid-method", pyramid_method, get_args(DownsampleMethod)),
        nodata=nodata,
        crs=None if crs is None else str(crs),
    )
    with suspending() as control, showing_messages(ProgressDisplay(quiet=quiet)) as display:
        return _export(request, Destination(request.file, overwrite), control, display)


class _Plan(NamedTuple):
    """What an export reads and writes."""

    source: Source
    image: Image
    file_format: FileFormat
    method: DownsampleMethod

    @property
    def meaning(self) -> str:
        """All that the file takes from the source's metadata. It is text, in which NaN equals itself."""
        return repr((self.source.layout.describe(), self.image.box, self.file_format, self.method))


@dataclass(frozen=True)
class _Request:
    """A call of `export`."""

    source: Location
    file: Store
    name: str  # The file's name as it was given, which may be that of a link.
    region: Region | None
    format: ExportFormat | None
    method: DownsampleMethod | None
    nodata: float | str | None
    crs: str | None

    def plan(self) -> _Plan:
        """Opens the source as it is now, and refuses what cannot be exported. It writes nothing."""
        location, image_axes, placement = self._find_array()
        source, metadata, array, _ = open_array(location, self.file, image_axes, self.nodata)
        if 0 in array.shape:
            raise RefusedError(f"{source.store} is empty, so there is nothing to export.")
        if placement is None and (level := find_image_level(source.store, len(array.shape))):
            placement = Placement.of_level(level)
        box = parse_region(self.region, array) or Box.whole(array.shape)
        image = Image(source.store, array, metadata.attributes, box)
        file_format: FileFormat
        if self._choose_format(image) == "cog":
            file_format = Cog.of(image, self.crs)
        elif self.crs:
            raise RefusedError("--crs is for a GeoTIFF, since an OME-TIFF has no CRS. Leave it out.")
        else:
            file_format = OmeTiff.of(image, placement)
        has_classes = array.dtype.kind == "b" or bool({"flag_values", "flag_masks"} & set(metadata.attributes))
        method = choose_method(array, self.method or ("mode" if has_classes else None))
        return _Plan(source, image, file_format, method)

    def _find_array(self) -> tuple[Location, tuple[str, ...] | None, Placement | None]:
        """The array that the source stands for. If it is an image, also the names of its axes and its placement."""
        store, axes, placement = source_at(self.source), None, None
        if images := find_images(store):
            first, *others = paths = list(images.full_resolutions)
            if others:
                raise RefusedError(
                    f"{store} has {len(paths):,} images, and a file holds one. "
                    f"Add the path of one: {format_first_few(paths, len(paths), 3)}."
                )
            axes, placement = images.axes(first), images.placement(first)
        return input_for(ArrayPair(self.source, self.file.root), self.source), axes, placement

    def _choose_format(self, image: Image) -> ExportFormat:
        if self.name.endswith(_OME_SUFFIXES):
            if self.format == "cog":
                raise RefusedError(f"{self.file} is named as an OME-TIFF. For --format cog, end its name in .tif.")
            return "ome-tiff"
        if self.format:
            return self.format
        if not self.name.endswith(_TIFF_SUFFIXES):
            raise RefusedError(f"An export is a TIFF. End the name of {self.file} in .ome.tif or .tif.")
        return "cog" if self.crs or is_georeferenced(image) else "ome-tiff"


def _local_file(file: Location) -> Store:
    if not isinstance(file, str | os.PathLike) or not os.fspath(file):
        raise RefusedError(f"Expected the path of a file to write, but got {file!r}.")
    if "://" in os.fspath(file) and not os.fspath(file).startswith("file://"):
        raise RefusedError("`export` writes a local file, not a URL. Export to a folder, and upload the file.")
    return store_at(file)


def _export(request: _Request, destination: Destination, control: SuspendControl, display: ProgressDisplay) -> Result:
    began = time.monotonic()
    path = request.file.root

    def interrupt() -> None:
        if control.reason:
            raise SuspendedError(f"Stopped by {control.reason}, so no file was written. The same command starts again.")

    with refusing_unreadable():
        plan = request.plan()
        import_library("imagecodecs")
        destination.require_free([source_at(request.source), plan.source.store])
        reader = BoxReader(plan.source, plan.image.box, interrupt)
    file_format = plan.file_format
    axes = ", ".join(f"{name} {length:,}" for name, length in file_format.axes.items())
    log.info(f"Exporting {plan.source.store} as {file_format.title}: {axes}, {file_format.dtype}")
    for note in file_format.notes:
        log.warning(note)
    if reader.absent:
        noun = plural(reader.absent, reader.layout.noun)
        log.info(f"The fill value stands in for {reader.absent:,} absent {noun}.")

    with _failing_on_storage_error(path), destination.scratch_folder() as folder:
        written = Exporter(plan.image, file_format, reader, _halving(plan), display, interrupt).write(folder)
        _require_unchanged(request, plan, reader)
        interrupt()
        size = os.path.getsize(written.path)
        destination.commit(written.path)
    display.end()
    seconds = round(time.monotonic() - began, 3)
    levels = f"{written.levels} {plural(written.levels, 'resolution')}"
    log.info(f"Wrote {path} in {seconds:.1f} s: {format_bytes(size)}, {levels}.")

    stage = StageResult("export", Counts(total=written.tiles, done=written.tiles, computed=written.tiles))
    described = {
        "path": path,
        "format": file_format.name,
        "axes": file_format.axes,
        "dtype": written.dtype,
        "levels": written.levels,
        "method": plan.method,
        "bytes": size,
    }
    output = OutputResult(path, "complete", [stage], source=plan.source.store.root)
    return Result(state="complete", seconds=seconds, outputs=[output], absent=reader.absent, export=described)


def _halving(plan: _Plan) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """The function that halves a plane, as the `downsample` step would.

    By default it takes the mode for the results of `label`, OME-Zarr label images, booleans, and arrays with
    `categorical`, `flag_values` or `flag_masks`.
    """
    values = plan.file_format.values
    operation = downsampling(values.dtype, (2, 2), plan.method, values.left_out)

    def halve(plane: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.asarray(operation.apply(plane, cast(Context, None)))  # It needs no context.

    return halve


def _require_unchanged(request: _Request, plan: _Plan, reader: BoxReader) -> None:
    """Fails unless the source's chunks and metadata are still those that the export began with."""
    reader.require_unchanged()
    try:
        is_same = request.plan().meaning == plan.meaning
    except RefusedError as error:
        raise FailedError(f"{plan.source.store} could not be read again after the export. {error}") from None
    if not is_same:
        raise changed_error(plan.source.store)


@contextlib.contextmanager
def _failing_on_storage_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = str(error.strerror or error).rstrip(".") + (f" ({error.filename})" if error.filename else "")
        raise FailedError(
            f"Cannot export to {path}: {cause}. Check that the source can be read, and that the file's folder has "
            "room for twice its size. Then run the same command again."
        ) from None
