"""The hashes that the ledger's digests are sums of. `checkpoint.ledger` specifies them."""

import numpy as np
from numpy.typing import ArrayLike

from tilewright.core.digest import Hashes, Integers
from tilewright.storage.native.chunks import call


def hash_rows(*columns: ArrayLike) -> Hashes:
    """A 64-bit hash of each row of 64-bit integers. A column may be one number, which all rows then have."""
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns))
    assert all(array.ndim == 1 and array.dtype in (np.int64, np.uint64) for array in arrays)
    places = np.array([(array.ctypes.data, array.strides[0]) for array in arrays], np.int64)
    hashes = np.empty(len(arrays[0]), np.uint64)
    call("hash_rows", places, len(places), hashes, len(hashes))
    return hashes


def source_hashes(source: int, numbers: ArrayLike, sizes: ArrayLike, stamps: ArrayLike) -> Hashes:
    """The hash of each stored object of the stage's input number `source`. An absent one's is zero."""
    present = np.asarray(sizes) >= 0
    return hash_rows(source, numbers, sizes, stamps) * present


def content_hashes(source: int, chunks: Integers, checksums: ArrayLike) -> Hashes:
    """The hash of each chunk of the stage's input number `source`, from its position and its checksum.

    `chunks` has a row for each. The array's shape plays no part. An absent chunk's checksum and hash are zero.
    """
    return np.where(np.asarray(checksums) == 0, np.uint64(0), hash_rows(source, *chunks.T, checksums))
