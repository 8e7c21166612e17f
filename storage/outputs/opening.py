"""Opens a finished output for the caller's program to read."""

import asyncio
from collections.abc import Iterable
from typing import Any

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import Buffer, BufferPrototype

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.tables import Table
from tilewright.storage.checkpoint.marks import is_unfinished
from tilewright.storage.outputs.files.table_files import decode_file, require_format
from tilewright.storage.stores.store import Extent, Store


def open_array(store: Store) -> Any:
    """An output as a read-only array of zarr-python. Refuses one that is not complete now."""
    metadata = read_metadata(store)
    if is_unfinished(metadata):
        raise RefusedError(f"{store} is not complete, so parts of it are missing. Finish its job first.")
    readable = _ReadingStore(store) if store.remote else zarr.storage.LocalStore(store.root, read_only=True)
    return zarr.open_array(readable, mode="r", zarr_format=2 if metadata.layout.zarr_format == 2 else 3)


def open_table(file: Store) -> Table:
    """The columns in a table's file."""
    folder, name = file.split()
    require_format(name)
    if (data := folder.get(name)) is None:
        raise RefusedError(f"{file} is gone. The same call writes it again.")
    try:
        return decode_file(name, data)
    except ValueError as error:
        raise RefusedError(f"{file} is no longer the table that its job wrote: {error}.") from None


class _ReadingStore(ZarrStore):
    """Lets zarr-python read a bucket with the credentials, endpoint and retries that the run had."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, store: Store) -> None:
        super().__init__(read_only=True)
        self._store = store

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ReadingStore) and other._store == self._store

    def __str__(self) -> str:
        return self._store.root

    def _read(self, key: str, wanted: ByteRequest | None) -> bytes | None:
        if wanted is None:
            return self._store.get(key)
        first: Extent | None
        if isinstance(wanted, RangeByteRequest):
            first = wanted.start, wanted.end - wanted.start
        else:
            first = (-wanted.suffix, wanted.suffix) if isinstance(wanted, SuffixByteRequest) else None
        if (reader := self._store.open(key, first)) is None:
            return None
        with reader:
            size = reader.version.size
            start, length = (wanted.offset, size) if isinstance(wanted, OffsetByteRequest) else first or (0, size)
            start = max(size + start, 0) if start < 0 else start
            return bytes(reader.read(start, min(length, size - start)))

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, wanted) for key, wanted in key_ranges))

    async def exists(self, key: str) -> bool:
        return (await asyncio.to_thread(self._store.version, key)).size >= 0

    def _unsupported(self, *arguments: Any) -> Any:
        raise NotImplementedError(f"{self} is open only for reading its values.")

    set = delete = list = list_prefix = list_dir = _unsupported  # type: ignore[assignment]
