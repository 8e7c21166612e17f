"""The native check of stored chunks, for one chunk."""

import numpy as np

from tilewright.storage.native.chunks import new_chunks
from tilewright.storage.native.frames import walk_frames


def walked(data, compressor, size, **options):
    chunks = new_chunks([0])
    chunks["length"] = len(data)
    return walk_frames(chunks, np.frombuffer(bytearray(data), np.uint8), compressor, size, **options)
