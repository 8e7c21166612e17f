"""A GeoTIFF's result as a dataset, since GDAL and xarray take its transform from coordinate arrays."""

from dataclasses import dataclass

import numpy as np

from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import TRANSFORM, Regrid
from tilewright.storage.conventions.coordinates import build_coordinate
from tilewright.storage.conventions.dataset import Variable
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.stores.store import Store

_VARIABLE_NAME = "band_data"


@dataclass(frozen=True)
class Raster(Variable):
    """A GeoTIFF as a variable, whose coordinates are computed from its transform. Its `store` is the file's own."""

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """The metadata as it is, since a GeoTIFF refers to no other arrays."""
        return result

    def group_contents(self, output: OutputDescription) -> GroupContents:
        """A group's contents with the coordinates `y` and `x`, which locate the centres of the output's pixels."""
        result = output.metadata
        lengths = dict(zip(result.names or (), result.layout.shape, strict=True))
        contents = GroupContents({})
        if TRANSFORM in result.attributes:  # Unless a step dropped one of its axes.
            pixel_width, _, left, _, pixel_height, top = result.attributes[TRANSFORM]
            for name, edge, step in (("y", top, pixel_height), ("x", left, pixel_width)):
                centres = edge + step * (np.arange(lengths[name]) + 0.5)
                files = build_coordinate(name, centres, {"axis": name.upper()}, result.layout.zarr_format)
                contents.add_array(name, files.documents, files.chunks)
        contents.consolidate(self.name, result)
        return contents


def find_raster(store: Store) -> Raster | None:
    """The raster in a file, or None unless it has a transform that coordinates can express. A rotated one is not."""
    metadata = read_metadata(store)
    transform = metadata.attributes.get(TRANSFORM)
    if not transform:
        return None
    is_rotated = transform[1] != 0 or transform[3] != 0
    if is_rotated or (metadata.names or ())[-2:] != ("y", "x"):
        return None
    return Raster(store, _VARIABLE_NAME)
