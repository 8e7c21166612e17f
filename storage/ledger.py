"""The ledger: immutable, checksummed batches of records, one record for each committed object."""

import secrets
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.storage.staging import CHECKPOINT, Staging
from tilewright.storage.store import Store

LEDGER = f"{CHECKPOINT}/ledger"
OMISSIONS = f"{CHECKPOINT}/omitted"
OUTSIDE, BLANK = range(2)  # Of the selection; and known to be all fill, as their sources are absent.
RECORD = np.dtype([("number", "<i8"), ("size", "<i8"), ("stamp", "<u8"), ("checksum", "<u8"), ("digest", "<u8")])
Records = NDArray[Any]

_HEADER = struct.Struct("<8s16sq")  # Magic, job id, stage.
_MAGIC = b"TWLEDG01"
_FULL = 1 << 16  # Records in a compacted batch.


class Record(NamedTuple):
    number: int
    size: int  # -1 if the object is all fill, and so absent.
    stamp: int
    checksum: int
    digest: int  # Of the source objects that were read for it.


@dataclass(frozen=True)
class Ledger:
    """The records of one stage of one job."""

    store: Store
    job_id: str
    stage: int
    total: int

    @property
    def _folder(self) -> str:
        return f"{LEDGER}/{self.stage}"

    @property
    def _header(self) -> bytes:
        return _HEADER.pack(_MAGIC, bytes.fromhex(self.job_id), self.stage)

    def names(self, writer: Staging | None = None) -> list[str]:
        """Every batch, or those that one writer published."""
        prefix = f"{writer.name}." if writer else ""
        return [name for name in self.store.names(self._folder) if name.startswith(prefix)]

    def publish(self, staging: Staging, records: Sequence[Record] | Records) -> None:
        table = records if isinstance(records, np.ndarray) else np.array(list(records), RECORD)
        name = f"{staging.name}.{secrets.token_hex(8)}"
        staging.add(f"{self._folder}/{name}", self._sealed(table.tobytes()))

    def load(self, name: str) -> Records | None:
        """A batch's records: none if it is damaged or another job's, and None if it has vanished."""
        data = self.store.get(f"{self._folder}/{name}")
        if data is None:
            return None
        body = self._unsealed(data) or b""
        records = np.frombuffer(body, RECORD, len(body) // RECORD.itemsize)
        return records[(records["number"] >= 0) & (records["number"] < self.total)]

    def read(self, names: Iterable[str] | None = None) -> Iterator[Records]:
        """The records of these batches, or of all, in tables of a handy size."""
        return _regrouped(self._batches() if names is None else self.store.map(self.load, names))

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
        if data is None or (body := self._unsealed(data)) is None:
            return np.zeros((2, self.total), bool)
        bits = np.unpackbits(np.frombuffer(zlib.decompress(body), np.uint8), count=2 * self.total)
        return bits.view(bool).reshape(2, self.total)

    def omit(self, staging: Staging, omissions: NDArray[np.bool_]) -> None:
        staging.put(f"{OMISSIONS}/{self.stage}", self._sealed(zlib.compress(np.packbits(omissions).data)))

    def _sealed(self, content: bytes) -> bytes:
        body = self._header + content
        return body + xxhash.xxh3_64_digest(body)

    def _unsealed(self, data: bytes) -> memoryview | None:
        """None if it is damaged or another job's."""
        body = memoryview(data)[:-8]
        whole = xxhash.xxh3_64_digest(body) == data[-8:] and data.startswith(self._header)
        return body[_HEADER.size :] if whole else None

    def recorded(self) -> NDArray[np.bool_]:
        """Which objects have a record, checked or not, or need none."""
        mask: NDArray[np.bool_] = np.logical_or(*self.omissions())
        for records in self.read():
            mask[records["number"]] = True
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
            self.replace(staging, small, self.read(small))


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
