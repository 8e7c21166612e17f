"""What an exported file holds: a box of an array as planes of pixels, and what their values mean."""

import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError, install_command
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.axes import enclosing_image
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.grids.stated_grid import StatedGrid, unpacked
from tilewright.storage.conventions.nodata import can_represent
from tilewright.storage.stores.store import Store

_GDAL_METADATA_TAG = 42112
_GDAL_NODATA_TAG = 42113


@dataclass(frozen=True)
class Image:
    """A box of an array, with the axes that become a file's rows, columns and planes."""

    store: Store
    array: ArrayDescription
    attributes: Document
    box: Box

    @cached_property
    def grid(self) -> StatedGrid:
        """What the whole array states of where its pixels lie."""
        return StatedGrid(self.store, self.array.shape, self.array.axes, self.attributes)

    @cached_property
    def plane_axes(self) -> tuple[int, int]:
        """The axes of rows and of columns: those that are recognised as y and x, or else the last of space."""
        names = self.grid.directions
        row, column = (names.index(name) if name in names else None for name in ("y", "x"))
        others = [axis for axis in range(len(names)) if axis not in (row, column)]
        others.sort(key=self.array.spatial.__getitem__)
        if len(names) < 2:
            raise RefusedError(f"{self.store} has fewer than two axes, so it is no image. Keep it as Zarr.")
        column = others.pop() if column is None else column
        row = others.pop() if row is None else row
        return row, column

    @property
    def other_axes(self) -> list[int]:
        """The axes along which planes follow one another."""
        return [axis for axis in range(len(self.array.shape)) if axis not in self.plane_axes]

    @property
    def plane_shape(self) -> Shape:
        """The number of rows and of columns."""
        return tuple(self.box.shape[axis] for axis in self.plane_axes)

    def axis_name(self, axis: int) -> str:
        """What a message calls an axis."""
        return self.array.axes[axis] or f"axis {axis}"

    def for_each(self, attribute: str, axis: int) -> list[Any] | None:
        """The box's part of an attribute that has an item for each position along an axis, if it has that."""
        items = self.attributes.get(attribute)
        if isinstance(items, list) and len(items) == self.array.shape[axis]:
            return items[self.box.slices()[axis]]
        return None

    def channels(self, axis: int) -> list[Document]:
        """For each position of the box along an axis, its "label" and "color" as far as they are known."""
        length = self.array.shape[axis]
        found: list[Document] = [{}] * length
        omero = enclosing_image(self.store).ome.get("omero") if axis == self.array.channel else None
        listed = omero.get("channels") if isinstance(omero, dict) else None
        own_names = self.attributes.get("channel_names") if axis == self.array.channel else None
        long_names = own_names or self.attributes.get("long_name")  # rioxarray keeps the names of bands there.
        if isinstance(listed, list) and len(listed) == length:
            found = [channel if isinstance(channel, dict) else {} for channel in listed]
        elif isinstance(long_names, list) and len(long_names) == length:
            found = [{"label": name} for name in long_names]
        elif stored := self.grid.stored_coordinate(axis):
            values, attributes = unpacked(*stored), stored[0].attributes
            if self.array.axes[axis] == "band" and values.tolist() == list(range(1, length + 1)):
                labels = [""] * length  # rioxarray numbers the bands as any file does.
            elif values.dtype.kind in "iuf":
                labels = [f"{self.axis_name(axis)}={value} {attributes.get('units', '')}".strip() for value in values]
            else:
                labels = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
            found = [{"label": label} for label in labels]
        return [
            {key: printable(channel[key]) for key in ("label", "color") if channel.get(key)}
            for channel in found[self.box.slices()[axis]]
        ]


@dataclass(frozen=True)
class Values:
    """How stored values are written to a file, and what they stand for there."""

    stored: np.dtype[Any]  # The type in which the array's bytes are meant.
    dtype: np.dtype[Any]  # The file's type.
    nodata: float | None
    also_missing: tuple[float, ...]  # Further values that mean missing. A file has only one, so they become `nodata`.
    scaling: dict[str, float | str]  # The scale, offset and unit, by the names of GDAL's roles.

    @classmethod
    def of(cls, image: Image, substitutes: dict[str, str]) -> "Values":
        """The values of an image, in a format that has `substitutes` for the types that it lacks."""
        array, packing = image.array, image.array.packing
        stored = packing.count_dtype if packing else array.dtype
        nodata = [] if array.nodata is None else [array.nodata, *array.more_nodata]
        missing = np.array(nodata, array.dtype).view(stored).tolist()
        dtype = np.dtype(substitutes.get(stored.name, stored))
        if missing and not can_represent(dtype, missing[0]):
            raise RefusedError(
                f"This format has no {stored}, and {dtype} cannot hold {missing[0]}, the no-data value of "
                f"{image.store}. Use --format cog."
            )
        scaling: dict[str, float | str] = {}
        if packing and packing.is_scaled:
            scaling = {"scale": packing.scale, "offset": packing.offset}
        if isinstance(units := image.attributes.get("units"), str):
            scaling["unittype"] = printable(units)
        return cls(stored, dtype, missing[0] if missing else None, tuple(missing[1:]), scaling)

    @property
    def left_out(self) -> float | None:
        """The no-data value for lower resolutions, which leave out NaN whether or not it is declared."""
        return math.nan if self.nodata is None and self.dtype.kind == "f" else self.nodata

    def convert(self, block: NDArray[Any]) -> NDArray[Any]:
        """Stored values as the file has them. Raises OverflowError if its type cannot hold one."""
        block = block.view(self.stored)
        if self.also_missing:
            block = np.where(np.isin(block, np.array(self.also_missing, self.stored)), self.nodata, block)  # type: ignore[arg-type]
        if self.dtype.itemsize < self.stored.itemsize:
            for value in (int(block.min()), int(block.max())):
                if not can_represent(self.dtype, value):
                    raise OverflowError(f"This format has no {self.stored}, and {self.dtype} cannot hold {value}")
        return block.astype(self.dtype, copy=False)

    def gdal_tags(self, band_names: list[str | None]) -> list[tuple[int, str, int, bytes, bool]]:
        """GDAL's TIFF tags for the no-data value, and each band's scaling and name, as tifffile takes them."""
        root = ElementTree.Element("GDALMetadata")
        for band, name in enumerate(band_names):
            for role, value in (self.scaling | ({"description": name} if name else {})).items():
                item = ElementTree.SubElement(root, "Item", name=role.upper(), sample=str(band), role=role)
                item.text = str(value).replace("&", "&amp;")  # GDAL unescapes the text twice.
        texts = {_GDAL_METADATA_TAG: ElementTree.tostring(root, "unicode")} if len(root) else {}
        if self.nodata is not None:
            texts[_GDAL_NODATA_TAG] = str(self.nodata)
        return [(tag, "s", 0, text.encode(), False) for tag, text in texts.items()]


def printable(text: object) -> str:
    """Text without the characters that XML cannot hold."""
    return "".join(character for character in str(text) if character.isprintable())


def require_one_long_axis(image: Image, axes: list[int], place: str) -> None:
    """Refuses an image that has more than one position along several axes, where the file has one `place` for them."""
    long_axes = [image.axis_name(axis) for axis in axes if image.box.shape[axis] > 1]
    if len(long_axes) > 1:
        raise RefusedError(
            f"{' and '.join(long_axes)} of {image.store} would share {place}. "
            "Select one position along all but one of them with --region."
        )


def import_library(module: str) -> Any:
    """Imports a library of the `tiff` extra, or refuses with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise RefusedError(f"This export needs {module}. Run {install_command('tiff')}.") from None
