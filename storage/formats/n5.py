"""The reader of N5 datasets, which decodes their blocks with tensorstore."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Index, count_chunks
from tilewright.storage.arrays.documents import Document
from tilewright.storage.formats.array_file import MAX_LISTED, ChunkFolder, format_listing, import_optional
from tilewright.storage.formats.cf_attributes import dataset_value_attributes
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import Version

_ATTRIBUTES_FILE = "attributes.json"
_COMPRESSIONS = ("raw", "gzip", "bzip2", "xz", "blosc", "zstd")  # Those that tensorstore decodes.
_BLOCK_NUMBER = re.compile(r"0|[1-9][0-9]*")
_SEARCH_DEPTH = 4  # How far below a group its datasets are looked for, to name them in a message.
_UNITS = {"um": "µm"}  # OME's symbols, where they differ from N5's.
_TENSORSTORE_NOTES = re.compile(r" \[(source locations|tensorstore_spec)=.*", re.DOTALL)


class N5Dataset(ChunkFolder):
    """An N5 dataset's folder. Each block is a chunk.

    N5 and tensorstore list the fastest axis first. The array has the reverse order, as in zarr-python and z5py.
    """

    def __init__(self, path: str, inner_path: str = "") -> None:
        super().__init__(path)
        self._folder = FolderStore(path)
        self._attributes_version = self._folder.version(_ATTRIBUTES_FILE)
        stated = _read_attributes(path)
        _require_supported(path, stated)
        tensorstore = import_optional("tensorstore", "n5", path)
        # A block that vanishes after it was found must not read as zeros.
        spec = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{path}/"}, "fill_missing_data_reads": False}
        self._array = _result(tensorstore.open(spec, read=True)).T
        self.shape = tuple(self._array.shape)
        self.dtype = np.dtype(self._array.dtype.numpy_dtype)
        self.chunks = tuple(self._array.chunk_layout.read_chunk.shape)
        self._grid = count_chunks(self.shape, self.chunks)
        self.attributes = dataset_value_attributes(stated, self.dtype, path).attributes
        self.attributes.pop("units", None)  # In N5 that is the unit of the axes.
        if all(labels := self._array.domain.labels):
            self.names = tuple(labels)
            if "downsamplingFactors" not in stated:  # Writers differ on whether `resolution` includes them.
                self.attributes |= _pixel_sizes(self.names, self._array.dimension_units)

    def read(self, box: Box) -> NDArray[Any]:
        return np.asarray(_result(self._array[box.slices()].read()))

    def chunk_file_version(self, index: Index) -> Version:
        return self._folder.version("/".join(map(str, reversed(index))))

    def chunk_files(self) -> Iterator[tuple[Index, Version]]:
        for key, version in self._folder.walk("", len(self.shape)):
            parts = key.split("/")
            if all(map(_BLOCK_NUMBER.fullmatch, parts)):
                index = tuple(map(int, reversed(parts)))
                if all(position < length for position, length in zip(index, self._grid, strict=True)):
                    yield index, version

    @staticmethod
    def reads_folder(path: str) -> bool:
        """Whether a folder is a part of an N5 container. A group counts, so that its refusal can list its datasets."""
        return os.path.lexists(f"{path}/{_ATTRIBUTES_FILE}") or ".n5/" in f"{path.lower()}/"

    def is_current(self) -> bool:
        return self._folder.version(_ATTRIBUTES_FILE) == self._attributes_version


def _read_attributes(folder: str) -> Document:
    """The attributes of a group or dataset. A group need not have any."""
    try:
        attributes = json.loads(text) if (text := FolderStore(folder).get(_ATTRIBUTES_FILE)) is not None else {}
    except ValueError as error:
        raise ValueError(f"{folder}/{_ATTRIBUTES_FILE} is not JSON: {error}") from None
    return attributes if isinstance(attributes, dict) else {}


def _require_supported(path: str, stated: Document) -> None:
    """Refuses a folder that is no dataset, or a dataset whose blocks tensorstore does not decode."""
    if "dimensions" not in stated:
        names = list(itertools.islice(_datasets_in(path, _SEARCH_DEPTH), MAX_LISTED + 1))
        if not names:
            raise RefusedError(
                f"{path} is neither a Zarr array nor an N5 dataset, whose {_ATTRIBUTES_FILE} states its dimensions. "
                "Give the folder of one."
            )
        raise RefusedError(f"Choose an N5 dataset of {path}, as in {path}/{names[0]}. It has {format_listing(names)}.")
    if stated.get("isLabelMultiset"):
        raise RefusedError(f"{path} holds several labels for each voxel. Export it from Paintera as plain labels.")
    compression = stated.get("compression", {}).get("type", "raw")
    if compression not in _COMPRESSIONS:
        raise RefusedError(
            f"{path} is compressed with {compression}, which tensorstore does not read. "
            f"Save it with one of {', '.join(_COMPRESSIONS)}."
        )


def _datasets_in(group: str, depth: int) -> Iterator[str]:
    """The paths of the datasets within a group, down to this many levels."""
    for name in sorted(FolderStore(group).names()):
        if "dimensions" in _read_attributes(f"{group}/{name}"):
            yield name
        elif depth > 1:
            yield from (f"{name}/{inner}" for inner in _datasets_in(f"{group}/{name}", depth - 1))


def _pixel_sizes(names: tuple[str, ...], steps: tuple[Any, ...]) -> Document:
    """The attributes for the pixel size, from what tensorstore makes of N5's `resolution` and `units`."""
    stated = {name: step for name, step in zip(names, steps, strict=True) if step is not None and step.base_unit}
    sizes = {name: step.multiplier for name, step in stated.items()}
    units = {name: _UNITS.get(step.base_unit, step.base_unit) for name, step in stated.items()}
    return {"pixel_size": sizes, "pixel_size_units": units} if sizes else {}


def _result(future: Any) -> Any:
    """The result of a call of tensorstore's. An error loses its status code and its notes for developers."""
    try:
        return future.result()
    except ValueError as error:
        raise ValueError(re.sub(r"^[A-Z_]+: ", "", _TENSORSTORE_NOTES.sub("", str(error)))) from None
