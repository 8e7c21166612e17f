"""Decides how a result is stored: its layout, its metadata and its pyramid."""

import posixpath
from dataclasses import replace

from tilewright.storage.arrays.regrid import regridded
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, inherit_metadata
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.pyramid import plan_levels
from tilewright.tasks.analysis.pyramid import pyramid_method
from tilewright.tasks.planning.array_pairs import ArrayPair
from tilewright.tasks.planning.limits import require_limits
from tilewright.tasks.planning.option_values import Format, Pyramid
from tilewright.tasks.planning.sources import OpenedArray


def plan_output(
    pair: ArrayPair, source: OpenedArray, result: ArrayDescription, wanted: Format, pyramid: Pyramid | None
) -> OutputDescription:
    """The output takes after the source, except where the steps or the options say otherwise."""
    regrid, placement = result.from_source, None
    template = regridded(source.metadata, regrid, result.shape, result.dtype.itemsize)
    if pyramid or (pair.axes and (regrid.changes or source.placement)):
        placement = source.placement or pair.placement or Placement.of_array(source.source.store, source.metadata)
        placement = placement.regridded(regrid).as_image()
    if source.source.store.is_virtual:  # Such a source has no compressor to pass on.
        wanted = replace(wanted, compressor=wanted.compressor or "zstd")
    layout = wanted.layout(template.layout, result.dtype)
    require_limits(layout)
    if layout.fill and not result.source_units and (result.categorical or result.from_mask):
        layout = replace(layout, fill=bytes(len(layout.fill)))  # What is not computed must read as background.

    image_axes = placement.names if placement else pair.axes
    if image_axes:  # An image's group names the axes. In Zarr 2 their names would make xarray's rules apply.
        template = replace(template, names=image_axes if source.metadata.names else None)
    elif layout.zarr_format == 2 and template.names and template.names != source.metadata.names:
        names = tuple(name or f"dim_{axis}" for axis, name in enumerate(template.names))  # Zarr 2 names all or none.
        template = replace(template, names=names)
    metadata = inherit_metadata(template, layout, result)
    if image_axes and layout.zarr_format == 3:
        metadata = replace(metadata, names=image_axes)
    metadata.attributes.pop(TILEWRIGHT_ATTRIBUTE, None)

    output = OutputDescription(result, pair.drop_stale_references(metadata, regrid), placement)
    if not (pyramid and placement):
        return output
    levels = plan_levels(posixpath.basename(pair.path), metadata, placement, pyramid.levels)
    return replace(output, levels=levels, method=pyramid_method(result, pyramid.method))
