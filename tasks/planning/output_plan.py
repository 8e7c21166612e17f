"""Decides how a result is stored: its layout, its metadata and its pyramid."""

import posixpath
from dataclasses import replace

from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, inherit_metadata
from tilewright.storage.conventions.axes import enclosing_image, is_image_level
from tilewright.storage.conventions.axis_order import has_image_name, image_order, is_image_order
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.images.ome import OmeHierarchy
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.pyramid import plan_levels
from tilewright.storage.conventions.regridding import kept_channel_names, regridded
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import Location, store_at
from tilewright.tasks.analysis.pyramid import pyramid_method
from tilewright.tasks.planning.array_pairs import ArrayPair
from tilewright.tasks.planning.inputs.sources import OpenedArray
from tilewright.tasks.planning.label_plan import as_labels_of, plan_label_image
from tilewright.tasks.planning.limits import require_limits
from tilewright.tasks.planning.option_values import Format, Pyramid


def is_named_as_image(output: Location, reading: Reading) -> bool:
    """Whether an output is an OME-Zarr image by its name. A name did not count in checkpoint format 1."""
    return not reading.format_1 and has_image_name(store_at(output))


def plan_output(
    pair: ArrayPair, source: OpenedArray, result: ArrayDescription, wanted: Format, pyramid: Pyramid | None
) -> OutputDescription:
    """The output takes after the source, except where the steps or the options say otherwise.

    Its axes are still in the order of the steps' result, which the options follow. `plan_image` completes an image.
    """
    if pair.labelled:
        result, wanted = as_labels_of(pair.labelled, result, wanted, pyramid)
    regrid, given = result.from_source, source.description
    template = regridded(source.metadata, regrid, result.shape, result.dtype.itemsize, given.axes, given.types)
    placement = _new_placement(pair, source, result, pyramid)
    if source.source.store.is_virtual:  # Such a source has no compressor to pass on.
        wanted = replace(wanted, compressor=wanted.compressor or "zstd")
    layout = wanted.layout(template.layout, result)
    require_limits(layout)
    if _is_image(pair) and not pair.reading.format_1:  # OME-Zarr 0.4 requires it, and some readers assume it.
        layout = replace(layout, separator="/")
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

    channels = regrid.axis_from(given.types.index("channel")) if "channel" in given.types else Axis(0)
    return OutputDescription(result, pair.drop_stale_references(metadata, regrid), placement, source_channels=channels)


def plan_image(
    pair: ArrayPair, source: OpenedArray, output: OutputDescription, pyramid: Pyramid | None
) -> OutputDescription:
    """The output with an image's order of axes, its channels and its pyramid. One that is no image stays as it is."""
    if output.placement is None:
        return output
    placement, format_1 = output.placement, pair.reading.format_1
    keeps_order = format_1 or (pair.axes and is_image_order(placement.types))
    axes = placement.names, placement.types, output.array.shape
    if pair.labelled:
        order = image_order(*axes, sort_space=True, space_order=pair.labelled.space_names)
    else:
        order = image_order(*axes, sort_space=not keeps_order)
    if order.changes:
        metadata = _reordered(output.metadata, order, placement)
        placement = placement.regridded(order)
        output = replace(
            output, array=output.array.regridded(order), metadata=metadata, placement=placement, reordering=order
        )

    if pair.labelled:
        return plan_label_image(pair.labelled, pair, source, output, pyramid)
    result, store = output.array, source.source.store
    names = kept_channel_names(source.metadata.attributes, result.from_source, source.description.types)
    if names and len(names) == (1 if result.channel is None else result.shape[result.channel]):
        output = replace(output, channel_names=names)
    if not pair.axes and is_image_level(store, len(source.description.shape)):
        output = replace(output, omero=enclosing_image(store).ome.get("omero"))
    if not pyramid:
        return output
    levels = plan_levels(posixpath.basename(pair.path), output.metadata, placement, pyramid.levels, format_1=format_1)
    return replace(output, levels=levels, method=pyramid_method(result, pyramid.method))


def _is_image(pair: ArrayPair) -> bool:
    """Whether the output is the full resolution of an OME-Zarr image."""
    return pair.group is not None and isinstance(pair.group.origin, OmeHierarchy)


def _new_placement(
    pair: ArrayPair, source: OpenedArray, result: ArrayDescription, pyramid: Pyramid | None
) -> Placement | None:
    """The placement of an output image. None for any other output, and for an image whose source's metadata holds."""
    if not (pair.group and _is_image(pair)):
        return None
    if pair.axes and not pyramid and not pair.labelled and not result.from_source.changes and not source.placement:
        must_be_valid = has_image_name(pair.group.output) and not pair.reading.format_1
        if is_image_order(result.types) or not must_be_valid:
            return None
    stated = source.placement or pair.placement
    stated = stated or Placement.of_array(source.source.store, source.metadata, format_1=pair.reading.format_1)
    if pair.labelled:
        stated = pair.labelled.naming(stated)
    return stated.regridded(result.from_source).typed(result, format_1=pair.reading.format_1)


def _reordered(metadata: Metadata, order: Regrid, placement: Placement) -> Metadata:
    """An output's metadata with its axes permuted. Its chunks and shards are the same boxes, whoever chose them."""
    layout = metadata.layout
    shape, chunks = order.shape(layout.shape), order.shape(layout.chunks)
    layout = replace(layout, shape=shape, chunks=chunks, shards=layout.shards and order.shape(layout.shards))
    return replace(
        regridded(metadata, order, shape, layout.dtype.itemsize, placement.names, placement.types), layout=layout
    )
