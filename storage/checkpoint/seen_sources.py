"""The chunks or shards of the sources that a job has seen, so that one which vanishes does not pass for fill.

The file `seen` is written before any chunk. Its header is TWSEEN02 and the job id. Through zlib follow a line of JSON
with each source's grid by its name, and then two rows of bits for each source, each padded to whole bytes. The first
has the objects that must be there, and the second those whose absence has consent.

Without that file, a stored result that no longer fits its source and has an absent source object within reach needs
`--accept missing-source`.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Shape
from tilewright.storage.checkpoint.envelope import seal, unseal
from tilewright.storage.stores.staging import CHECKPOINT, Staging
from tilewright.storage.stores.store import Store

SEEN = f"{CHECKPOINT}/seen"
_PRESENT_ROW = 0
_ACCEPTED_ABSENT_ROW = 1


class SeenObjects(NamedTuple):
    """What a job knows of one source's stored objects: which must be there, and which may be absent."""

    grid: Shape
    bits: NDArray[np.uint8]  # A row for each set, packed with a byte's most significant bit first.

    @classmethod
    def of(cls, grid: Shape, present: NDArray[np.bool_], accepted_absent: NDArray[np.bool_]) -> "SeenObjects":
        """Packs the two masks."""
        return cls(grid, np.stack([np.packbits(present), np.packbits(accepted_absent)]))

    @property
    def expected(self) -> NDArray[np.bool_]:
        """The stored objects that must be there, as when an audit has found them."""
        return self._row(_PRESENT_ROW)

    @property
    def accepted_absent(self) -> NDArray[np.bool_]:
        """The stored objects whose absence the user has accepted."""
        return self._row(_ACCEPTED_ABSENT_ROW)

    def equals(self, other: "SeenObjects") -> bool:
        """Whether another list says the same, on the same grid."""
        return self.grid == other.grid and np.array_equal(self.bits, other.bits)

    def has_any(self, numbers: NDArray[np.int64]) -> bool:
        """Whether any of these stored objects is among the `present`. It does not unpack the rest."""
        return bool((self.bits[_PRESENT_ROW, numbers // 8] & (0x80 >> numbers % 8)).any())

    def _row(self, row: int) -> NDArray[np.bool_]:
        return np.unpackbits(self.bits[row], count=math.prod(self.grid)).view(bool)


def read_seen(store: Store, job_id: str) -> dict[str, SeenObjects]:
    """What a job has seen of each source, by name. Empty if the job has no sound list, as in format 1."""
    content = unseal(_header(job_id), store.get(SEEN))
    if content is None:
        return {}
    grids_line, _, packed = zlib.decompress(content).partition(b"\n")
    sources = {}
    offset = 0
    for name, grid in json.loads(grids_line).items():
        row_bytes = (math.prod(grid) + 7) // 8
        bits = np.frombuffer(packed, np.uint8, 2 * row_bytes, offset).reshape(2, row_bytes)
        sources[name] = SeenObjects(tuple(grid), bits)
        offset += bits.nbytes
    return sources


def write_seen(staging: Staging, job_id: str, sources: Mapping[str, SeenObjects]) -> None:
    """Replaces the list of what a job has seen, atomically and durably."""
    grids_line = json.dumps({name: seen.grid for name, seen in sources.items()}).encode() + b"\n"
    content = b"".join([grids_line, *(seen.bits.tobytes() for seen in sources.values())])
    staging.put(SEEN, seal(_header(job_id), zlib.compress(content)))


def _header(job_id: str) -> bytes:
    return b"TWSEEN02" + bytes.fromhex(job_id)
