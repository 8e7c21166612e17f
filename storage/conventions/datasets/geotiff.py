"""A GeoTIFF's result as a dataset, since GDAL and xarray take its transform from coordinate arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.arrays.regrid import TRANSFORM, Regrid
from tilewright.storage.conventions.datasets.coordinates import build_coordinate
from tilewright.storage.conventions.datasets.dataset import Variable
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.raster_attributes import CONTROL_POINTS, MASK, points_as_geojson
from tilewright.storage.stores.store import Store

_VARIABLE_NAME = "band_data"
_GRID_MAPPING = "spatial_ref"  # rioxarray looks for a coordinate of this name, if the variable names none.


@dataclass(frozen=True)
class Raster(Variable):
    """A GeoTIFF as a variable, whose coordinates are computed from its transform. Its `store` is the file's own."""

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """The metadata as it is, since a GeoTIFF refers to no other arrays."""
        return result

    def group_contents(self, output: OutputDescription) -> GroupContents:
        """A group's contents with a grid mapping, and the coordinates `y` and `x` of the pixels' centres."""
        result = output.metadata
        zarr_format = result.layout.zarr_format
        lengths = dict(zip(result.names or (), result.layout.shape, strict=True))
        contents = GroupContents({})
        if mapping := _grid_mapping(result.attributes):
            _add_scalar(contents, _GRID_MAPPING, np.int64(0), mapping, zarr_format)
        for name, edge, step in self._grid_axes(output):
            centres = edge + step * (np.arange(lengths.get(name, 1)) + 0.5)
            if name in lengths:
                files = build_coordinate(name, centres, {"axis": name.upper()}, zarr_format)
                contents.add_array(name, files.documents, files.chunks)
            else:
                _add_scalar(contents, name, centres[0], {"axis": name.upper()}, zarr_format)
        contents.consolidate(self.name, result)
        return contents

    def _grid_axes(self, output: OutputDescription) -> Iterator[tuple[str, float, float]]:
        """The name, first edge and pixel size of `y` and `x`, as far as they still have a place on Earth."""
        if TRANSFORM in output.metadata.attributes:
            yield from _upright_axes(output.metadata.attributes)
            return
        # A result that has lost one of the two, as a transect has, has no transform. The source's places the rest.
        regrid = output.array.from_source
        for origin, (name, edge, step) in enumerate(_upright_axes(read_metadata(self.store).attributes), -2):
            axis = regrid.axis_from(regrid.rank + origin)
            if axis and not axis.is_mixed:
                yield name, edge + step * float(axis.shift), step / float(axis.scale)


def find_raster(store: Store) -> Raster | None:
    """The raster in a file, or None unless it has a place on Earth."""
    metadata = read_metadata(store)
    attributes = metadata.attributes
    # Only the GeoTIFF reader states these, and a job of checkpoint format 1 does not use it.
    is_placed_by_gdal = (
        {"_CRS", "crs"} <= attributes.keys()
        or {TRANSFORM, "transform"} <= attributes.keys()
        or isinstance(attributes.get(CONTROL_POINTS), dict)
    )
    if (metadata.names or ())[-2:] == ("y", "x") and (is_placed_by_gdal or _is_upright(attributes)):
        return Raster(store, _VARIABLE_NAME)
    return None


def require_no_mask(store: Store, attributes: Document, nodata: object) -> None:
    """Refuses --nodata for an array whose masked pixels hold a value of Tilewright's, which would pass for data."""
    if nodata is not None and MASK in attributes:
        raise RefusedError(
            f"The missing pixels of {store} are those of a mask, which --nodata cannot replace. Leave it out, or "
            "give the GeoTIFF with --stored-values to take its numbers without the mask."
        )


def _is_upright(attributes: Document) -> bool:
    """Whether there is a transform that coordinates can express. A rotated one is not."""
    transform = attributes.get(TRANSFORM)
    return bool(transform and transform[1] == 0 and transform[3] == 0)


def _upright_axes(attributes: Document) -> list[tuple[str, float, float]]:
    """The name, first edge and pixel size of `y` and `x`, if there is an upright transform."""
    if not _is_upright(attributes):
        return []
    pixel_width, _, left, _, pixel_height, top = attributes[TRANSFORM]
    return [("y", top, pixel_height), ("x", left, pixel_width)]


def _grid_mapping(attributes: Document) -> Document:
    """The CRS, transform and control points, as rioxarray has them in a grid mapping."""
    mapping = {}
    gcps = attributes.get(CONTROL_POINTS, {})
    if wkt := attributes.get("_CRS", {}).get("wkt") or gcps.get("crs"):
        mapping["crs_wkt"] = mapping["spatial_ref"] = wkt
    if TRANSFORM in attributes:
        a, b, c, d, e, f = attributes[TRANSFORM]
        mapping["GeoTransform"] = " ".join(map(str, (c, a, b, f, d, e)))
    if gcps:
        mapping[CONTROL_POINTS] = points_as_geojson(gcps)
    return mapping


def _add_scalar(contents: GroupContents, name: str, value: np.generic, attributes: Document, zarr_format: int) -> None:
    """Adds a coordinate of the whole group that has no axes."""
    layout = replace(Layout.plain((1,), value.dtype, (1,), bytes(value.itemsize), zarr_format), scalar=True)
    if zarr_format == 2:  # xarray would take the fill value for missing.
        layout = replace(layout, fill=None)
    contents.add_array(name, encode_metadata(Metadata(layout, (), attributes)), {layout.key((0,)): value.tobytes()})
    contents.attributes["coordinates"] = f"{contents.attributes.get('coordinates', '')} {name}".lstrip()
