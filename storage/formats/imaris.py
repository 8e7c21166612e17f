"""The reader of Imaris files, which since Imaris 5.5 are HDF5 with a dataset for each time point and channel."""

import contextlib
import math
import re
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.units import ome_unit
from tilewright.storage.formats.array_file import ArrayFile, choose_chunks
from tilewright.storage.formats.hdf5_access import find_node, open_hdf5, read_unit, require_readable

_UNNAMED = "(name not specified)"  # What Imaris writes as the name of a channel that has none.
_EXTENT_AXES = {"z": 2, "y": 1, "x": 0}  # The number of each axis in the attributes ExtMin0 to ExtMax2.
_TIME_STEP_TOLERANCE = 0.01  # The share by which intervals may differ from their mean, and still count as even.


class ImarisImage(ArrayFile):
    """The full resolution of an image in an Imaris file, without the padding that fills its last chunks.

    Its axes are t, c, z, y and x.
    """

    format_name = "Imaris"
    suffixes = (".ims",)
    takes_inner_path = True

    def __init__(self, path: str, inner_path: str = "") -> None:
        """`inner_path` is the image's number. It may be empty if the file has just one."""
        super().__init__(path)
        with open_hdf5(path) as file:
            ending = _select_image(file, path, inner_path)
            self._level = f"DataSet{ending}/ResolutionLevel 0"
            image_info = self._texts(file, f"DataSetInfo{ending}/Image")
            time_info = self._texts(file, f"DataSetInfo{ending}/TimeInfo")
            times = max(self._count(file, self._level, "TimePoint"), int(time_info.get("FileTimePoints") or 0))
            channels = max(self._count(file, f"{self._level}/TimePoint {time}", "Channel") for time in range(times))
            names = [self._texts(file, f"DataSetInfo{ending}/Channel {c}").get("Name", "") for c in range(channels)]
            size, self.dtype, unit = self._describe_volume(file, 0, 0, image_info)
            for time, channel in np.ndindex(times, channels):
                other_size, other_dtype, _ = self._describe_volume(file, time, channel, image_info)
                if (other_size, other_dtype) != (size, self.dtype):
                    raise ValueError(
                        f"{self._group(time, channel)} is {format_shape(other_size)} {other_dtype}, "
                        f"but the first is {format_shape(size)} {self.dtype}"
                    )
        self.shape = (times, channels, *size)
        self.names = ("t", "c", "z", "y", "x")
        self.chunks = choose_chunks(self.shape, (1, 1, *unit), self.dtype.itemsize, self.names)
        self.attributes = _pixel_sizes(image_info, time_info, dict(zip(self.names, self.shape, strict=True)))
        if any(names := ["" if name == _UNNAMED else name for name in names]):
            self.attributes["channel_names"] = names

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(box.shape, self.dtype)
        with open_hdf5(self.path) as file:
            for time, channel in np.ndindex(box.shape[:2]):
                group = self._group(box.start[0] + time, box.start[1] + channel)
                values[time, channel] = file[f"{group}/Data"][box.slices()[2:]]
        return values

    def _group(self, time: int, channel: int) -> str:
        return f"{self._level}/TimePoint {time}/Channel {channel}"

    def _require(self, file: Any, name: str) -> Any:
        """The group or dataset with this name, without which the file is damaged."""
        node = find_node(file, self.path, name)
        if node is None:
            raise ValueError(f"{name} is missing")
        return node

    def _count(self, file: Any, group: str, word: str) -> int:
        """How many members such as "Channel 0" a group should have, going by the highest number."""
        matches = (re.fullmatch(rf"{word} (\d+)", name) for name in self._require(file, group))
        return 1 + max((int(match[1]) for match in matches if match), default=0)

    def _texts(self, file: Any, group: str) -> dict[str, str]:
        """A group's attributes as text. There are none if the group is absent."""
        node = find_node(file, self.path, group)
        return {} if node is None else {name: _text(value) for name, value in node.attrs.items()}

    def _describe_volume(
        self, file: Any, time: int, channel: int, image_info: dict[str, str]
    ) -> tuple[Shape, np.dtype[Any], Shape]:
        """The true size, the type and the read unit of one channel at one time."""
        group = self._group(time, channel)
        dataset = self._require(file, f"{group}/Data")
        require_readable(dataset, self.path)
        stated = dataset.parent.attrs
        lengths = [_text(stated.get(f"ImageSize{axis}", image_info.get(axis, ""))) for axis in "ZYX"]
        if not all(length.isdecimal() and int(length) for length in lengths):
            raise ValueError(f"it does not state the size of {group}")
        size = tuple(map(int, lengths))
        if dataset.ndim != 3 or any(stored < length for stored, length in zip(dataset.shape, size, strict=True)):
            raise ValueError(f"{group} holds {format_shape(dataset.shape)} of an image of {format_shape(size)}")
        return size, dataset.dtype, read_unit(dataset)


def _select_image(file: Any, path: str, inner_path: str) -> str:
    """What the names of an image's groups end in: nothing for the first image, and its number for another."""
    matches = (re.fullmatch(r"DataSet([1-9]\d*)?", name) for name in file)
    numbers = sorted((match[1] or "0" for match in matches if match), key=int)
    if not numbers:
        raise RefusedError(f"{path} is HDF5, but has no Imaris image. To read a dataset of it, name it .h5.")
    if inner_path not in numbers and (inner_path or len(numbers) > 1):
        raise RefusedError(f"Choose an image of {path} by its number, as in {path}/0. It has {len(numbers)}.")
    number = inner_path or numbers[0]
    return "" if number == "0" else number


def _text(value: Any) -> str:
    """An attribute as text. Imaris stores text, numbers included, as an array of single characters."""
    parts = np.ravel(value).tolist()
    data = b"".join(part if isinstance(part, bytes) else str(part).encode(errors="surrogateescape") for part in parts)
    try:
        return data.decode().strip()
    except UnicodeDecodeError:
        return data.decode("latin-1").strip()


def _pixel_sizes(image_info: dict[str, str], time_info: dict[str, str], lengths: dict[str, int]) -> Document:
    """The attributes for the time step, and for the pixel size, which is the image's extent over its length."""
    sizes, units = {}, {}
    if step := _time_step(time_info, lengths["t"]):
        sizes["t"], units["t"] = step, "s"
    if unit := ome_unit(image_info.get("Unit") or "um"):
        for axis, number in _EXTENT_AXES.items():
            with contextlib.suppress(KeyError, ValueError):
                extent = float(image_info[f"ExtMax{number}"]) - float(image_info[f"ExtMin{number}"])
                if 0 < extent < math.inf:
                    sizes[axis], units[axis] = extent / lengths[axis], unit.symbol
    return {"pixel_size": sizes, "pixel_size_units": units} if sizes else {}


def _time_step(time_info: dict[str, str], count: int) -> float | None:
    """The seconds between time points, or None unless the file states their times and those are evenly spaced."""
    try:
        times = [datetime.fromisoformat(time_info[f"TimePoint{number + 1}"]) for number in range(count)]
    except (KeyError, ValueError):
        return None
    if count < 2:
        return None
    intervals = np.diff([(time - times[0]).total_seconds() for time in times])
    step = float(intervals.mean())
    return step if step > 0 and np.allclose(intervals, step, rtol=_TIME_STEP_TOLERANCE) else None
