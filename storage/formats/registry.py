"""The list of source formats. A new format is an `ArrayFile` subclass in a file of its own, and a line here."""

from tilewright.storage.formats.array_file import ArrayFile
from tilewright.storage.formats.npy import Npy
from tilewright.storage.formats.tiff import Tiff
from tilewright.storage.formats.tiff_stack import Slices
from tilewright.storage.formats.video import Video

# If two readers claim a path in the same way, the earlier one gets it. Messages list the formats in this order.
READERS: list[type[ArrayFile]] = [
    Tiff,
    Slices,
    Npy,
    Video,
]
