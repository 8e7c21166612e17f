"""The saved state of iterations under way."""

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
_COUNTS = struct.Struct("<qq")  # Iterations done, and arrays.


@dataclass(frozen=True)
class Partials:
    """The states of one tile. One counts only for this job, and for the sources that it was made from."""

    staging: Staging
    job_id: str
    tile: str
    content: int  # A digest of the checksums of the tile's source chunks.
    stamps: int  # One of their sizes and stamps, which is what format 1 has.

    def _key(self, name: str = "") -> str:
        folder = f"{PARTIALS}/{xxhash.xxh3_128_hexdigest(self.tile.encode())}"
        return f"{folder}/{xxhash.xxh3_128_hexdigest(name.encode())}" if name else folder

    def _header(self, magic: bytes, digest: int) -> bytes:
        return struct.pack("<8s16sQ", magic, bytes.fromhex(self.job_id), digest)

    def save(self, name: str, done: int, arrays: Sequence[NDArray[Any]]) -> None:
        buffer = io.BytesIO()
        buffer.write(_COUNTS.pack(done, len(arrays)))
        for array in arrays:
            np.save(buffer, array, allow_pickle=False)
        self.staging.put(self._key(name), seal(self._header(b"TWPART02", self.content), buffer.getbuffer()))

    def load(self, name: str) -> tuple[int, list[NDArray[Any]]] | None:
        data = self.staging.store.get(self._key(name))
        headers = self._header(b"TWPART02", self.content), self._header(b"TWPART01", self.stamps)
        if (saved := unseal(headers[0], data) or unseal(headers[1], data)) is None:
            return None
        buffer = io.BytesIO(saved)
        done, count = _COUNTS.unpack(buffer.read(_COUNTS.size))
        return done, [np.load(buffer, allow_pickle=False) for _ in range(count)]

    def discard(self) -> None:
        self.staging.remove_folder(self._key())
