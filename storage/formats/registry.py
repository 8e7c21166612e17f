"""The list of source formats. A new format is an `ArrayFile` subclass in a file of its own, and a line here."""

from tilewright.storage.formats.array_file import ArrayFile
from tilewright.storage.formats.hdf5 import Hdf5Dataset
from tilewright.storage.formats.imaris import ImarisImage
from tilewright.storage.formats.n5 import N5Dataset
from tilewright.storage.formats.netcdf.reader import NetcdfArray
from tilewright.storage.formats.npy import NpyFile
from tilewright.storage.formats.slices.reader import TiffStack
from tilewright.storage.formats.tiff.reader import TiffImage
from tilewright.storage.formats.video import VideoFile

# If two readers claim a path in the same way, the earlier one gets it. Messages list the formats in this order.
READERS: list[type[ArrayFile]] = [
    TiffImage,
    TiffStack,
    Hdf5Dataset,
    ImarisImage,
    NetcdfArray,
    N5Dataset,
    NpyFile,
    VideoFile,
]
