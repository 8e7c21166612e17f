"""The source objects that a job's audits have seen, so that one which vanishes does not pass for fill."""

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


class Seen(NamedTuple):
    """Two sets of one source's objects, with a bit for each object."""

    grid: Shape
    bits: NDArray[np.uint8]

    @classmethod
    def of(cls, grid: Shape, present: NDArray[np.bool_], excused: NDArray[np.bool_]) -> "Seen":
        return cls(grid, np.stack([np.packbits(present), np.packbits(excused)]))

    @property
    def present(self) -> NDArray[np.bool_]:
        """Those that an audit has found stored."""
        return self._row(0)

    @property
    def excused(self) -> NDArray[np.bool_]:
        """Those whose absence the user has accepted."""
        return self._row(1)

    def has(self, number: int) -> bool:
        """Whether one object is among the `present`."""
        return bool(self.bits[0, number // 8] & 0x80 >> number % 8)

    def _row(self, row: int) -> NDArray[np.bool_]:
        return np.unpackbits(self.bits[row], count=math.prod(self.grid)).view(bool)


def read_seen(store: Store, job_id: str) -> dict[str, Seen]:
    """By the name of the source. Empty if the job has no sound list, as in format 1."""
    if (content := unseal(_header(job_id), store.get(SEEN))) is None:
        return {}
    line, _, rest = zlib.decompress(content).partition(b"\n")
    found, offset = {}, 0
    for name, grid in json.loads(line).items():
        size = 2 * -(-math.prod(grid) // 8)
        found[name] = Seen(tuple(grid), np.frombuffer(rest, np.uint8, size, offset).reshape(2, size // 2))
        offset += size
    return found


def write_seen(staging: Staging, job_id: str, sources: Mapping[str, Seen]) -> None:
    line = json.dumps({name: seen.grid for name, seen in sources.items()}).encode() + b"\n"
    content = b"".join([line, *(seen.bits.tobytes() for seen in sources.values())])
    staging.put(SEEN, seal(_header(job_id), zlib.compress(content)))


def _header(job_id: str) -> bytes:
    return b"TWSEEN02" + bytes.fromhex(job_id)
