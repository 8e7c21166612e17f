"""The reader of NumPy's .npy files."""

from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape
from tilewright.storage.formats.array_file import ArrayFile, choose_chunks
from tilewright.storage.formats.raw import RawReader


class NpyFile(ArrayFile):
    """The array in a .npy file. One in Fortran order is read as its transpose in C order."""

    format_name = ".npy"
    suffixes = (".npy",)
    signatures = (b"\x93NUM",)

    def __init__(self, path: str, inner_path: str = "") -> None:
        super().__init__(path)
        with open(path, "rb") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran_order, self.dtype = read_header(file)
            data_offset = file.tell()
        if self.dtype.kind not in "biufc":  # `VirtualZarr` refuses any other type, and its data may be a pickle.
            return
        self._raw = RawReader(path, data_offset, self._reordered(self.shape) or (1,), self.dtype)
        self.raw_offset = None if self._fortran_order else self._raw.native_offset
        read_unit = self._reordered(self._raw.read_unit) if self.shape else ()
        self.chunks = choose_chunks(self.shape, read_unit, self.dtype.itemsize)

    def read(self, box: Box) -> NDArray[Any]:
        values = self._raw.read(Box(self._reordered(box.start), self._reordered(box.stop)))
        return values.T if self._fortran_order else values

    def _reordered(self, per_axis: Shape) -> Shape:
        """Converts a shape or an index from the array's order of axes to the file's, or back."""
        return per_axis[::-1] if self._fortran_order else per_axis
