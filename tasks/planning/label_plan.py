"""Decides how a result is stored as the labels of an OME-Zarr image: in that image's version, and with its levels."""

import posixpath
from dataclasses import replace

from tilewright.core.errors import RefusedError
from tilewright.storage.conventions.axes import is_image_level
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.images.label_image import LabelledImage
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.tasks.analysis.pyramid import pyramid_method
from tilewright.tasks.planning.array_pairs import ArrayPair
from tilewright.tasks.planning.inputs.sources import OpenedArray
from tilewright.tasks.planning.option_values import Format, Pyramid


def as_labels_of(
    image: LabelledImage, result: ArrayDescription, wanted: Format, pyramid: Pyramid | None
) -> tuple[ArrayDescription, Format]:
    """A result as labels, with the format that the image needs. Refuses what would make the image invalid."""
    if result.dtype.kind not in "iu" or (result.packing and result.packing.is_scaled):
        raise RefusedError(
            f"The labels of {image.store} must be integers, but the result is "
            f"{'packed' if result.packing else result.dtype}. End with a step such as `threshold`, `label` or "
            "`cast dtype=uint32`, or choose an output outside the image."
        )
    if wanted.zarr_format is not None and str(wanted.zarr_format) != str(image.zarr_format):
        raise RefusedError(
            f"{image.store} has Zarr format {image.zarr_format}, so its labels must too. Leave out --zarr-format."
        )
    if image.zarr_format == 2 and str(wanted.shards).lower() != "none":
        raise RefusedError(f"{image.store} has Zarr format 2, so its labels can have no shards. Leave out --shards.")
    lower_levels = len(image.levels) - 1
    if pyramid and pyramid.levels not in (None, lower_levels):
        raise RefusedError(
            f"Labels get the lower resolutions of their image, and {image.store} has {lower_levels}. "
            "Leave out --pyramid."
        )
    return replace(result, categorical=True), replace(wanted, zarr_format=image.zarr_format)


def plan_label_image(
    image: LabelledImage, pair: ArrayPair, source: OpenedArray, output: OutputDescription, pyramid: Pyramid | None
) -> OutputDescription:
    """The output with the placement and the levels by which it lies over the image.

    Each level has the mode of the one before, or the nearest pixel where the image shrinks by no whole number. Labels
    of a crop or of a lower level lie where they came from, and have as many levels as the image.
    """
    assert output.placement
    is_placed = bool(pair.axes) or is_image_level(source.source.store, len(source.description.shape))
    axes = output.array.from_source.axes
    moved = tuple(is_placed and abs(axis.scale) == 1 and (axis.shift != 0 or axis.scale < 0) for axis in axes)
    name = posixpath.basename(pair.path)
    placement, levels = image.overlay(name, output.metadata, output.placement, is_placed=is_placed, moved=moved)
    method = pyramid_method(output.array, pyramid.method if pyramid else None)
    return replace(output, placement=placement, levels=levels, method=method, is_label_image=True)
