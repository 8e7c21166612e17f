"""The ledger: immutable, checksummed batches of records, one record for each committed object."""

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
from tilewright.storage.checkpoint.envelope import seal, unseal
from tilewright.storage.stores.staging import CHECKPOINT, Staging
from tilewright.storage.stores.store import Store

LEDGER = f"{CHECKPOINT}/ledger"
OMISSIONS = f"{CHECKPOINT}/omitted"
OUTSIDE, BLANK = range(2)  # Of the selection; and known to be all fill, as their sources are absent.
# In place of a size: the job itself may replace this object, so whatever is stored there is nobody's edit.
REWRITING = -2

_FORMAT_1_FIELDS = [("number", "<i8"), ("size", "<i8"), ("stamp", "<u8"), ("checksum", "<u8"), ("digest", "<u8")]
RECORD = np.dtype([*_FORMAT_1_FIELDS, ("ctimes", "<u8"), ("content", "<u8")])
Records = NDArray[Any]

_FULL = 1 << 16  # Records in a compacted batch.


class Record(NamedTuple):
    number: int
    size: int  # -1 if the object is all fill, and so absent.
    stamp: int
    checksum: int
    # Three digests of the source within its reach.
    digest: int = 0  # Of the sizes and stamps that the worker saw.
    ctimes: int = 0  # Of the ctimes that the driver saw, before the worker read.
    content: int = 0  # Of the bytes that were read. A record of format 1 has 0.


def rewriting_notes(numbers: ArrayLike) -> Records:
    """Entries that announce the rewriting of these objects."""
    notes = np.zeros(np.size(numbers), RECORD)
    notes["number"], notes["size"] = numbers, REWRITING
    return notes


@dataclass(frozen=True)
class Ledger:
    """The records of one stage of one job."""

    store: Store
    job_id: str
    stage: int
    grid: Shape  # Of the stage's stored objects, which are numbered over it.

    @property
    def total(self) -> int:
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

    def names(self, writer: Staging | None = None) -> list[str]:
        """Every batch, or those that one writer published."""
        prefix = f"{writer.name}." if writer else ""
        return [name for name in self.store.names(self._folder) if name.startswith(prefix)]

    def publish(self, staging: Staging, records: Sequence[Record] | Records) -> None:
        """Adds one batch, atomically and durably."""
        table = records if isinstance(records, np.ndarray) else np.array(list(records), RECORD)
        name = f"{staging.name}.{secrets.token_hex(8)}"
        staging.add(f"{self._folder}/{name}", seal(self._header, table.tobytes()))

    def load(self, name: str) -> Records | None:
        """A batch's entries: none if it is damaged or another job's, and None if it has vanished."""
        data = self.store.get(f"{self._folder}/{name}")
        if data is None:
            return None
        if old := unseal(self._format_1_header, data):
            narrow = np.frombuffer(old, _FORMAT_1_FIELDS)
            entries = np.zeros(len(narrow), RECORD)
            entries[[name for name, _ in _FORMAT_1_FIELDS]] = narrow
        else:
            entries = np.frombuffer(unseal(self._header, data) or b"", RECORD)
        return entries[(entries["number"] >= 0) & (entries["number"] < self.total)]

    def entries(self, names: Iterable[str] | None = None) -> Iterator[Records]:
        """The records and the notes of rewriting in these batches, or in all, as tables of a handy size."""
        return _regrouped(self._batches() if names is None else self.store.map(self.load, names))

    def read(self, names: Iterable[str] | None = None) -> Iterator[Records]:
        """Like `entries`, for the records alone."""
        return (entries[entries["size"] != REWRITING] for entries in self.entries(names))

    def _batches(self) -> Iterator[Records]:
        seen: set[str] = set()
        vanished = True
        while vanished:  # A compaction moved records into a batch that was not listed yet.
            vanished = False
            names = set(self.names()) - seen
            seen |= names
            for records in self.store.map(self.load, names):
                if records is None:
                    vanished = True
                else:
                    yield records

    def omissions(self) -> NDArray[np.bool_]:
        """The objects that the last audit found rightly absent: in one row those OUTSIDE, in one the BLANK."""
        data = self.store.get(f"{OMISSIONS}/{self.stage}")
        if (body := unseal(self._header, data) or unseal(self._format_1_header, data)) is None:
            return np.zeros((2, self.total), bool)
        bits = np.unpackbits(np.frombuffer(zlib.decompress(body), np.uint8), count=2 * self.total)
        return bits.view(bool).reshape(2, self.total)

    def omit(self, staging: Staging, omissions: NDArray[np.bool_]) -> None:
        staging.put(f"{OMISSIONS}/{self.stage}", seal(self._header, zlib.compress(np.packbits(omissions).data)))

    def recorded(self) -> NDArray[np.bool_]:
        """Which objects have a record, checked or not, or need none."""
        mask: NDArray[np.bool_] = np.logical_or(*self.omissions())
        for records in self.read():
            mask[records["number"]] = True
        return mask

    def rightly_absent(self) -> NDArray[np.bool_]:
        """Which objects are recorded as all fill, or need no record."""
        mask: NDArray[np.bool_] = np.logical_or(*self.omissions())
        for records in self.read():
            mask[records["number"][records["size"] < 0]] = True
        return mask

    def checksums(self) -> NDArray[np.uint64]:
        """Each object's, or 0 if it is absent. True just after an audit, which leaves no other records."""
        found = np.zeros(self.total, np.uint64)
        for records in self.read():
            found[records["number"]] = records["checksum"]
        return found

    def replace(self, staging: Staging, names: Sequence[str], tables: Iterable[Records]) -> None:
        """Publishes `tables`, and only then deletes the batches `names`."""
        for records in _regrouped(tables):
            self.publish(staging, records)
        staging.remove_all([f"{self._folder}/{name}" for name in names])

    def compact(self, staging: Staging, names: Iterable[str]) -> None:
        """Merges the small batches among `names`."""
        limit = _FULL * RECORD.itemsize
        sizes = self.store.map(lambda name: (name, self.store.version(f"{self._folder}/{name}").size), names)
        small = [name for name, size in sizes if 0 <= size < limit]
        if len(small) > 1:
            self.replace(staging, small, self.entries(small))


def _regrouped(tables: Iterable[Records | None]) -> Iterator[Records]:
    held: list[Records] = []
    count = 0
    for records in tables:
        if records is not None and len(records):
            held.append(records)
            count += len(records)
        if count >= _FULL:
            yield np.concatenate(held)
            held, count = [], 0
    if held:
        yield np.concatenate(held)
