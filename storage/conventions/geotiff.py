"""A GeoTIFF's result as a dataset, since GDAL and xarray take its transform from coordinate arrays."""

import functools
from dataclasses import dataclass

import numpy as np

from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.arrays.regrid import TRANSFORM, Regrid
from tilewright.storage.conventions.dataset import Variable, coordinate
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.stores.store import Store


@dataclass(frozen=True)
class Raster(Variable):
    def fitted(self, result: Metadata, regrid: Regrid) -> Metadata:
        return result

    def contents(self, product: OutputDescription) -> GroupContents:
        result = product.metadata
        contents, version = GroupContents({}), result.layout.zarr_format
        lengths, edges = dict(zip(result.names or (), result.layout.shape, strict=True)), []
        if TRANSFORM in result.attributes:  # Unless a step dropped one of its axes.
            width, _, left, _, height, top = result.attributes[TRANSFORM]
            edges = [("y", lengths["y"], top, height), ("x", lengths["x"], left, width)]
        for name, length, edge, step in edges:
            centres = edge + step * (np.arange(length) + 0.5)
            *files, (key, chunk) = coordinate(name, centres, {"axis": name.upper()}, version).items()
            contents.documents |= {f"{name}/{file}": data for file, data in files}
            contents.chunks[f"{name}/{key}"] = functools.partial(bytes, chunk)
        contents.consolidate(self.name, result)
        return contents


def find_raster(store: Store) -> Raster | None:
    """None unless the file has a transform that coordinates can express, which a rotated one is not."""
    metadata = read_metadata(store)
    transform = metadata.attributes.get(TRANSFORM)
    upright = transform and transform[1] == transform[3] == 0 and (metadata.names or ())[-2:] == ("y", "x")
    return Raster(store, "band_data") if upright else None
