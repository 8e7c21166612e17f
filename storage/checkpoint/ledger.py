"""The ledger: immutable, checksummed batches of records, with one record for each commit of a stored object.

An entry of a batch is a record, or a note that the job may rewrite a stored object. `audit` decides which still hold.

A batch's header is TWLEDG02, the job id, the stage, and the rank and lengths of the stage's grid, so that its numbers
keep their meaning if an array is given another shape. An entry is the seven integers of `Record`, the first two signed.
A note has the size -2, and an all-fill record has a stamp and a checksum of 0.

A stamp is a file's modification time in nanoseconds, or the checksum of an object's ETag, less its quotes and W/. A
source's is taken from the open file before it is read, or from the answer that brings the bytes, and stays with the
cached chunk. Some sources have another:

- A web server with no ETags: the Last-Modified time in nanoseconds, or without that too, the object's checksum.
- A member of a zip: a hash of its CRC and time.
- A TIFF, HDF5, Imaris, NetCDF, .npy or video file, or a block of N5: a hash of the size and time of the files that hold
  the chunk, and for slices their names.
- An earlier stage's result with no shards: the object's checksum. The digests of an earlier stage's result come from
  that stage's records, not from its files.

A record's three digests are sums of hashes, modulo 2**64. A hash is 0 for what is absent. Otherwise it starts at 0 and
takes in each value in turn: that is added to it, and the sum goes through one step of SplitMix64.

- `digest` has a hash for each source object within reach: of the input's position, and the object's number, size and
  stamp.
- `ctimes` is the same with ctimes for stamps. An input that has none adds nothing. They come from the driver alone, so
  no result depends on nodes agreeing on them.
- `content` is 1 plus a hash for each source chunk within reach: of the input's position, the chunk's index along each
  axis, and the checksum of its stored bytes.

Chunks in the gaps of a slice with a step are not within reach. Under a rotation or a shear, a shard's sums are those of
its chunks' reaches, added up.

`omitted/STAGE` has a batch's header, and a row of bits through zlib. The row has a bit for each object, set if it is
OUTSIDE, and then a second bit for each, set if it is BLANK. A byte's most significant bit comes first. Each audit works
those out afresh, and lists them for `status` and `verify`.
"""

import math
import secrets
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.core.grid import Shape
from tilewright.core.records import joined
from tilewright.storage.checkpoint.envelope import seal, unseal
from tilewright.storage.stores.staging import CHECKPOINT, Staging
from tilewright.storage.stores.store import Store

LEDGER = f"{CHECKPOINT}/ledger"
OMISSIONS = f"{CHECKPOINT}/omitted"
# The rows of the omissions, which are the two reasons for a stored object to need no record.
OUTSIDE = 0  # The job's region or mask leaves it out.
BLANK = 1  # It is known to be all fill, as its sources are absent.
# The size that makes an entry a note: the job itself may replace the stored object, so what is there is nobody's edit.
REWRITING = -2

_FORMAT_1_FIELDS = [("number", "<i8"), ("size", "<i8"), ("stamp", "<u8"), ("checksum", "<u8"), ("digest", "<u8")]
RECORD = np.dtype([*_FORMAT_1_FIELDS, ("ctimes", "<u8"), ("content", "<u8")])
Records = NDArray[Any]  # A table with the dtype RECORD.

_FULL_BATCH = 1 << 16  # Entries in a compacted batch.


class Record(NamedTuple):
    """What the ledger says of one stored object as it was committed. It is one row of `Records`."""

    number: int  # Its position in the stage's grid, in C order.
    size: int  # In bytes, or -1 if it is all fill and so absent.
    stamp: int  # A file's modification time, or a hash of an ETag.
    checksum: int  # Of the stored object itself.
    # Three digests of the source within its reach.
    digest: int = 0  # Of the sizes and stamps that the worker saw.
    ctimes: int = 0  # Of the ctimes that the driver saw, before the worker read.
    content: int = 0  # Of the source's bytes that were read. A record of format 1 has 0.


def rewriting_notes(numbers: ArrayLike) -> Records:
    """Entries that announce that the job may rewrite these stored objects."""
    notes = np.zeros(np.size(numbers), RECORD)
    notes["number"] = numbers
    notes["size"] = REWRITING
    return notes


@dataclass(frozen=True)
class Ledger:
    """The records of one stage of one job."""

    store: Store
    job_id: str
    stage: int
    grid: Shape  # The stage's number of stored objects along each axis.

    @property
    def total(self) -> int:
        """The number of stored objects in the stage's grid."""
        return math.prod(self.grid)

    @property
    def _folder(self) -> str:
        return f"{LEDGER}/{self.stage}"

    @property
    def _header(self) -> bytes:
        numbers = self.stage, len(self.grid), *self.grid
        return b"TWLEDG02" + bytes.fromhex(self.job_id) + struct.pack(f"<{len(numbers)}q", *numbers)

    @property
    def _format_1_header(self) -> bytes:
        return b"TWLEDG01" + bytes.fromhex(self.job_id) + struct.pack("<q", self.stage)

    def batch_names(self, writer: Staging | None = None) -> list[str]:
        """The names of all the batches, or of those that one writer published."""
        prefix = f"{writer.name}." if writer else ""
        return [name for name in self.store.names(self._folder) if name.startswith(prefix)]

    def publish(self, staging: Staging, records: Sequence[Record] | Records) -> None:
        """Adds one batch, atomically and durably."""
        table = records if isinstance(records, np.ndarray) else np.array(list(records), RECORD)
        name = f"{staging.name}.{secrets.token_hex(8)}"
        staging.add(f"{self._folder}/{name}", seal(self._header, table.tobytes()))

    def load(self, name: str) -> Records | None:
        """Reads one batch. The table is empty if it is damaged or another job's, and None if it has vanished."""
        data = self.store.get(f"{self._folder}/{name}")
        if data is None:
            return None
        if format_1_content := unseal(self._format_1_header, data):
            format_1_entries = np.frombuffer(format_1_content, _FORMAT_1_FIELDS)
            entries = np.zeros(len(format_1_entries), RECORD)  # The fields that format 1 lacks stay 0.
            entries[[field for field, _ in _FORMAT_1_FIELDS]] = format_1_entries
        else:
            entries = np.frombuffer(unseal(self._header, data) or b"", RECORD)
        within_grid = (entries["number"] >= 0) & (entries["number"] < self.total)
        return entries.compress(within_grid)

    def entries(self, names: Iterable[str] | None = None) -> Iterator[Records]:
        """The records and the notes of rewriting in these batches, or in all, as tables of a handy size."""
        batches = self._load_all() if names is None else self.store.map(self.load, names)
        return _regrouped(batches)

    def read(self, names: Iterable[str] | None = None) -> Iterator[Records]:
        """The records in these batches, or in all. It is `entries` without the notes."""
        return (entries.compress(entries["size"] != REWRITING) for entries in self.entries(names))

    def _load_all(self) -> Iterator[Records]:
        """Reads every batch, and lists them again whenever one has vanished."""
        seen: set[str] = set()
        vanished = True
        while vanished:  # A compaction moved records into a batch that was not listed yet.
            vanished = False
            names = set(self.batch_names()) - seen
            seen |= names
            for records in self.store.map(self.load, names):
                if records is None:
                    vanished = True
                else:
                    yield records

    def omissions(self) -> NDArray[np.bool_]:
        """The stored objects that the last audit found to need no record, in the rows OUTSIDE and BLANK."""
        data = self.store.get(f"{OMISSIONS}/{self.stage}")
        body = unseal(self._header, data) or unseal(self._format_1_header, data)
        if body is None:
            return np.zeros((2, self.total), bool)
        bits = np.unpackbits(np.frombuffer(zlib.decompress(body), np.uint8), count=2 * self.total)
        return bits.view(bool).reshape(2, self.total)

    def write_omissions(self, staging: Staging, omissions: NDArray[np.bool_]) -> None:
        """Replaces the omissions, atomically and durably."""
        staging.put(f"{OMISSIONS}/{self.stage}", seal(self._header, zlib.compress(np.packbits(omissions).data)))

    def recorded(self) -> NDArray[np.bool_]:
        """Which stored objects have a record, checked or not, or need none."""
        mask: NDArray[np.bool_] = np.logical_or(*self.omissions())
        for records in self.read():
            mask[records["number"]] = True
        return mask

    def known_absent(self) -> NDArray[np.bool_]:
        """Which stored objects should be absent: they are recorded as all fill, or need no record."""
        mask: NDArray[np.bool_] = np.logical_or(*self.omissions())
        for records in self.read():
            all_fill = records["size"] < 0
            mask[records["number"][all_fill]] = True
        return mask

    def checksums(self) -> NDArray[np.uint64]:
        """The recorded checksum of each stored object, or 0 if it is absent.

        This is reliable only once an audit has found everything done, as an object may otherwise have old records.
        """
        checksums = np.zeros(self.total, np.uint64)
        for records in self.read():
            checksums[records["number"]] = records["checksum"]
        return checksums

    def replace(self, staging: Staging, names: Sequence[str], tables: Iterable[Records]) -> None:
        """Publishes `tables`, and only then deletes the batches `names`."""
        for records in _regrouped(tables):
            self.publish(staging, records)
        staging.remove_all([f"{self._folder}/{name}" for name in names])

    def compact(self, staging: Staging, names: Iterable[str]) -> None:
        """Merges the small batches among `names`."""
        full_bytes = _FULL_BATCH * RECORD.itemsize
        sizes = self.store.map(lambda name: (name, self.store.version(f"{self._folder}/{name}").size), names)
        small = [name for name, size in sizes if 0 <= size < full_bytes]
        if len(small) > 1:
            self.replace(staging, small, self.entries(small))


def _regrouped(tables: Iterable[Records | None]) -> Iterator[Records]:
    """Joins small tables into ones of at least a full batch. The last may be smaller."""
    gathered: list[Records] = []
    count = 0
    for records in tables:
        if records is not None and len(records):
            gathered.append(records)
            count += len(records)
        if count >= _FULL_BATCH:
            yield joined(gathered)
            gathered, count = [], 0
    if gathered:
        yield joined(gathered)
