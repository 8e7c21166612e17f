"""A NumPy .npy file."""

from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import ArrayFile, chunks_for
from tilewright.storage.formats.raw import RawReader


class NpyFile(ArrayFile):
    format_name = ".npy"
    suffixes = (".npy",)
    signatures = (b"\x93NUM",)

    def __init__(self, path: str, inner: str = "") -> None:
        super().__init__(path)
        with open(path, "rb") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(file)
            self._order = slice(None, None, -1 if self._fortran else 1)
            if self.dtype.kind in "biufc":  # Any other is refused, and may be a pickle.
                self._raw = RawReader(path, file.tell(), self.shape[self._order] or (1,), self.dtype)
                unit = self._raw.unit[self._order] if self.shape else ()
                self.chunks = chunks_for(self.shape, unit, self.dtype.itemsize)

    def read(self, box: Box) -> NDArray[Any]:
        values = self._raw.read(Box(box.start[self._order], box.stop[self._order]))
        return values.T if self._fortran else values
