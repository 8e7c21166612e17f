"""Finds the frame in which `measure --units physical` gives centroids and sizes."""

from collections.abc import Sequence

from tilewright.core.errors import RefusedError
from tilewright.storage.conventions.grids.physical_frame import PhysicalAxis, PhysicalFrame, stated_axis
from tilewright.storage.conventions.grids.stated_grid import StatedGrid
from tilewright.tasks.planning.inputs.pixel_size import PixelSizes
from tilewright.tasks.planning.inputs.sources import OpenedArray


def physical_frame(
    labels: OpenedArray, image: OpenedArray | None, image_axes: Sequence[int | None], sizes: PixelSizes | None
) -> PhysicalFrame:
    """The frame of the labels' axes of space. Each goes by --pixel-size, or else the labels, or else the image."""
    array = sizes.applied(labels, None).description if sizes else labels.description
    given = sizes.by_axis(labels) if sizes else {}
    of_labels, of_image = labels.grid, image.grid if image else None
    stated = {}
    for axis in (axis for axis, is_spatial in enumerate(array.spatial) if is_spatial):
        if size := given.get(axis):
            stated[axis] = PhysicalAxis({axis: size.value}, 0.0, size.unit.symbol if size.unit else "")
        elif found := stated_axis(of_labels, axis) or (of_image and _from_image(of_image, image_axes, axis)):
            stated[axis] = found
        elif array.shape[axis] > 1 or max(array.shape) <= 1:
            raise RefusedError(
                f"--units physical needs the size of a pixel along axis {array.axes[axis] or axis}, but "
                f"{labels.source.store} states none. Add --pixel-size, such as 0.5um or z:2um,y:0.5um,x:0.5um."
            )
    if not stated:
        raise RefusedError(f"--units physical needs an axis of space, and {labels.source.store} has none to measure.")
    return PhysicalFrame.of(stated)


def _from_image(image: StatedGrid, image_axes: Sequence[int | None], axis: int) -> PhysicalAxis | None:
    """What the image states about one of the labels' axes."""
    found = stated_axis(image, image_axes.index(axis)) if axis in image_axes else None
    if found is None:
        return None
    steps = {along: step for own, step in found.steps.items() if (along := image_axes[own]) is not None}
    return found._replace(steps=steps)
