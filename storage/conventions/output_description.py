"""How a job's result is stored, as the group around it must describe that."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.pyramid import PyramidLevel

_ALL_CHANNELS = Axis(0)


@dataclass(frozen=True)
class OutputDescription:
    """An output array with its Zarr metadata and its pyramid."""

    array: ArrayDescription
    metadata: Metadata
    placement: Placement | None = None  # Where an output image's voxels lie. None if the source's placement holds.
    levels: Sequence[PyramidLevel] = ()  # The lower resolutions of its pyramid.
    method: str | None = None  # The method by which the levels are downsampled.
    reordering: Regrid | None = None  # From the axes of the steps' result to the image's, if those differ.
    channel_names: Sequence[str] = ()  # The names of an image's channels, for one that has no display settings.
    omero: Document | None = None  # The display settings of the image that the source is one resolution of.
    source_channels: Axis | None = _ALL_CHANNELS  # What is left of the source's channels. None if they are merged.
    is_label_image: bool = False  # It lies in the `labels` group of an image.
