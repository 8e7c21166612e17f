"""Recognises a TIFF stack that was saved plane by plane, which tifffile shows as many series."""

import json
from typing import Any

from tilewright.storage.formats.geotiff.attributes import page_attributes
from tilewright.storage.formats.tiff import tags
from tilewright.storage.formats.tiff.calibration import read_calibration


def single_page_series(tifffile: Any, file: Any) -> list[Any] | None:
    """The series of a file in which every page describes itself as a whole image. None for any other file.

    tifffile gives the same, but compares each series with every other, which takes minutes for a long stack.
    """
    if not file.is_shaped:
        return None
    images = []
    for page in file.pages:
        try:
            stated = json.loads(page.shaped_description or "{}")
        except ValueError:  # An older form of description.
            return None
        axes = stated.get("axes", page.axes)
        is_whole = stated.get("shape") == list(page.shape) and len(axes) == len(page.shape)
        if not is_whole or page.is_reduced or page.is_mask or page.subifds:
            return None
        series = tifffile.TiffPageSeries([page], page.shape, page.dtype, axes, name=stated.get("name"), kind="shaped")
        if series.shape != page.shape:  # Older versions of tifffile drop axes of length 1.
            return None
        images.append(series)
    return images


def is_appended_stack(file: Any, images: list[Any]) -> bool:
    """Whether several series are alike, with nothing to say that they are separate images, as OME-XML or names do.

    They are alike if they have one shape, type, name and pixel size. `stack.tif/1` is then the second plane.
    """
    # After a truncated series, which has one page for all its planes, tifffile may overlook the next ones.
    if any(series.kind not in ("shaped", "generic") or series.is_truncated for series in images):
        return False

    def traits(series: Any) -> tuple[object, ...]:
        unit = series.keyframe if series.kind == "generic" else series
        attributes = repr(page_attributes(series.keyframe))  # As text, so that NaN equals NaN.
        attributes += repr(read_calibration(file, series, tags.axis_names(series, is_geotiff=False)))
        return unit.shape, unit.axes, series.dtype, series.name, series.keyframe.photometric, attributes

    return len(set(map(traits, images))) == 1 and not any(series.keyframe.is_subifd for series in images)
