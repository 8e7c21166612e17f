"""Saves the state of a task's iterations part-way through a tile, so that a rerun goes on from there.

A state is TWPART02, the job id, a digest of the checksums of the tile's source chunks, the iterations done, the number
of arrays, and those arrays in NumPy's .npy format. In its path, TILE and LOOP are hashes. States are removed once their
tile is recorded, and when new code has consent.
"""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.storage.checkpoint.envelope import seal, unseal
from tilewright.storage.stores.staging import CHECKPOINT, Staging

PARTIALS = f"{CHECKPOINT}/partial"
_HEADER = struct.Struct("<8s16sQ")  # The kind of file, the job id, and a digest of the sources.
_COUNTS = struct.Struct("<qq")  # The number of iterations done, and the number of arrays.


@dataclass(frozen=True)
class PartialResults:
    """The saved states of one tile's loops. A state counts only for this job, and the sources it was made from."""

    staging: Staging
    job_id: str
    tile: str  # Names the tile within its job.
    content: int  # A digest of the checksums of the tile's source chunks.
    stamps: int  # A digest of those chunks' sizes and stamps, which format 1 has instead.

    def _key(self, name: str = "") -> str:
        """The key of one loop's state, or with no name that of the tile's folder."""
        folder = f"{PARTIALS}/{xxhash.xxh3_128_hexdigest(self.tile.encode())}"
        return f"{folder}/{xxhash.xxh3_128_hexdigest(name.encode())}" if name else folder

    @property
    def _header(self) -> bytes:
        return _HEADER.pack(b"TWPART02", bytes.fromhex(self.job_id), self.content)

    @property
    def _format_1_header(self) -> bytes:
        return _HEADER.pack(b"TWPART01", bytes.fromhex(self.job_id), self.stamps)

    def save(self, name: str, done: int, arrays: Sequence[NDArray[Any]]) -> None:
        """Replaces the state of the loop `name` with these arrays, as they are after `done` iterations."""
        buffer = io.BytesIO()
        buffer.write(_COUNTS.pack(done, len(arrays)))
        for array in arrays:
            np.save(buffer, array, allow_pickle=False)
        self.staging.put(self._key(name), seal(self._header, buffer.getbuffer()))

    def load(self, name: str) -> tuple[int, list[NDArray[Any]]] | None:
        """The number of iterations done and the arrays of the loop `name`, or None if it has no valid state."""
        data = self.staging.store.get(self._key(name))
        saved = unseal(self._header, data) or unseal(self._format_1_header, data)
        if saved is None:
            return None
        buffer = io.BytesIO(saved)
        done, count = _COUNTS.unpack(buffer.read(_COUNTS.size))
        return done, [np.load(buffer, allow_pickle=False) for _ in range(count)]

    def discard(self) -> None:
        """Removes all of the tile's states."""
        self.staging.remove_folder(self._key())
