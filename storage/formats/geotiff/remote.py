"""A GeoTIFF in a bucket or on a web server, read in ranges through Tilewright's own connection."""

import contextlib
import copy
import errno
import functools
import io
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, Literal, TypeVar

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Index
from tilewright.storage.formats.array_file import ArrayFile
from tilewright.storage.formats.geotiff.files import RasterFiles, sidecar_names
from tilewright.storage.formats.geotiff.gdal_opener import serving
from tilewright.storage.formats.geotiff.pages import is_for_gdal, is_one_raster, open_pages
from tilewright.storage.formats.geotiff.reader import GeoTiff, geotiff_class, has_telling_sidecars
from tilewright.storage.formats.reading import Reading
from tilewright.storage.formats.virtual_zarr import VirtualZarr, cached_reader, zarr_layout
from tilewright.storage.stores.remote.errors import Absent, NoRange, StoreError
from tilewright.storage.stores.remote.fetch import fetch_range
from tilewright.storage.stores.remote.reader import RemoteReader, version_of
from tilewright.storage.stores.remote.stores import RemoteStore
from tilewright.storage.stores.store import Extent, Store, Version

T = TypeVar("T")
R = TypeVar("R")

_READ_AHEAD = 64 << 10  # The least that one request asks for.
_MAX_LAST_SEEN = 256
_last_seen: dict[object, "RemoteFiles"] = {}
_last_seen_lock = threading.Lock()


class _RangeFile(io.RawIOBase):
    """A remote object as a file. What it fetches stays in its reader."""

    def __init__(self, reader: RemoteReader, failures: list[Exception] | None = None) -> None:
        """With `failures`, an error is added there and the read comes short, since none can pass through GDAL."""
        self._reader = reader
        self._failures = failures
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.version.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        left = self._reader.version.size - self._position
        size = min(len(buffer), left)
        if size <= 0 or self._failures:
            return 0
        try:
            if not self._reader.has(self._position, size):
                self._reader.prefetch([(self._position, min(max(size, _READ_AHEAD), left))])
            count = self._reader.read_into(memoryview(buffer).cast("B")[:size], self._position)
        except Exception as error:
            if self._failures is None:
                raise
            self._failures.append(error)
            return 0
        self._position += count
        return count


class RemoteFiles(RasterFiles):
    """A TIFF at a URL, and its sidecars. No read mixes two versions of one."""

    def __init__(self, location: RemoteStore) -> None:
        """Asks for the version of each file. Raises FileNotFoundError if the TIFF is absent."""
        self.path = location.root
        self.name = location.split()[1]
        self._location = location
        self._readers: dict[str, RemoteReader] = {}  # Each keeps what has been read of its file's header.
        self.versions = {self.name: _ranged_version(location)}
        names = sidecar_names(self.name)
        answers = dict(zip(names, location.map(self._open_sidecar, names), strict=True))
        for name, answer in answers.items():
            if isinstance(answer, RemoteReader):
                self.versions[name], self._readers[name] = answer.version, answer
            elif answer == "denied" and None in answers.values():  # What is absent gets another answer here.
                raise RefusedError(
                    f"Access to {self.path_of(name)} was denied, and GDAL takes that file to describe {self.name}. "
                    f"Get access to it, or download {self.name} to read that alone."
                )

    def _open_sidecar(self, name: str) -> RemoteReader | Literal["denied"] | None:
        try:
            return self._location.open(f"../{name}", (0, 1))
        except StoreError as error:
            # That is the answer for what is absent from a bucket that may not be listed, or to a signed URL.
            if error.errno == errno.EACCES:
                return "denied"
            raise

    def _reader(self, name: str) -> RemoteReader:
        if name not in self._readers:
            reader = self._location.open("", (0, min(_READ_AHEAD, self.versions[name].size)))
            if reader is None or reader.version != self.versions[name]:
                raise StoreError(errno.ESTALE, "it keeps changing", self.path)
            self._readers[name] = reader
        return self._readers[name]

    def open(self, name: str) -> IO[bytes]:
        return _RangeFile(self._reader(name))  # type: ignore[return-value]

    @contextlib.contextmanager
    def for_gdal(self, extents: Sequence[Extent] = ()) -> Iterator[str]:
        readers = {name: copy.copy(self._reader(name)) for name in self.versions}  # So pixels are not kept.
        readers[self.name].prefetch(extents)
        failures: list[Exception] = []
        folder: Any = {
            name: (reader.version.size, functools.partial(_RangeFile, reader, failures))
            for name, reader in readers.items()
        }
        try:
            with serving(folder, self.path) as path:
                yield f"{path}/{self.name}"
        finally:
            if failures:  # GDAL may have carried on without what it could not read.
                raise failures[0] from None


def _ranged_version(location: RemoteStore) -> Version:
    """The version of an object. Refuses one that could only be read whole, or whose edits would go unnoticed."""
    path = location.locate("")
    try:
        meta = fetch_range(location.connection, path, (0, 1)).meta
    except Absent:
        raise FileNotFoundError(errno.ENOENT, "there is no such file", location.root) from None
    except NoRange:
        raise RefusedError(
            f"{location} is empty, or its server does not give parts of files (HTTP ranges). Download it first."
        ) from None
    if (version := version_of(meta)) is None:
        raise RefusedError(
            f"The server of {location} gives no ETag or time, so an edit would go unnoticed. Download it first."
        )
    return version


@dataclass(frozen=True, eq=False)
class RemoteRaster(VirtualZarr):
    """The store of a GeoTIFF at a URL."""

    location: RemoteStore = field(repr=False)

    remote: ClassVar[bool] = True

    @classmethod
    def at(cls, location: RemoteStore, reading: Reading) -> "RemoteRaster":
        """The store for the file as it is now. Raises FileNotFoundError if there is none."""
        reader_class = geotiff_class(reading)
        layout = zarr_layout(_open_remote(reader_class, location, revalidate=True))
        return cls(location.root, reader_class, location.root, "", layout, location)

    def _array_file(self, *, revalidate: bool = False) -> ArrayFile:
        assert issubclass(self.reader_class, GeoTiff)
        return _open_remote(self.reader_class, self.location, revalidate=revalidate)

    def _read_chunk(self, array_file: ArrayFile, index: Index) -> memoryview:
        with _forgetting_if_changed(self.location):
            return super()._read_chunk(array_file, index)

    def is_backed_by(self, path: str) -> bool:
        folder, name = self.location.split()
        return path in (self.file, *map(folder.path, sidecar_names(name)))

    def exists(self) -> bool:
        return self.location.open("", (0, 1)) is not None

    def split(self) -> tuple[Store, str]:
        return self.location.split()

    def path_from(self, other: Store) -> str:
        return self.location.path_from(other)

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return self.location.map(request, items)


def _known_files(location: RemoteStore, *, revalidate: bool) -> RemoteFiles:
    """The files at a URL as this process last saw them. With `revalidate`, the server is asked again."""
    key = location.root, location.connection.origin
    files = _last_seen.get(key)
    if files is None or revalidate:
        files = RemoteFiles(location)  # Under no lock, since its requests need threads that may be waiting for that.
        with _last_seen_lock:
            _last_seen[key] = files
            if len(_last_seen) > _MAX_LAST_SEEN:
                del _last_seen[next(iter(_last_seen))]
    return files


def _open_remote(reader_class: type[GeoTiff], location: RemoteStore, *, revalidate: bool) -> ArrayFile:
    """A reader of the file at a URL. Its header is fetched once in each process, until the file changes."""
    files = _known_files(location, revalidate=revalidate)

    def make() -> GeoTiff:
        with open_pages(files, files.name) as file:
            has_sidecars = has_telling_sidecars(files)
            is_raster = (has_sidecars or is_for_gdal(file)) and is_one_raster(file, has_sidecars=has_sidecars)
        if not is_raster:
            raise RefusedError(
                f"{location} is not a GeoTIFF of one image, and no other TIFF is read from a URL. Download it first."
            )
        return reader_class(location.root, files=files)

    key = reader_class, location.root, location.connection.origin, tuple(files.versions.items())
    with _forgetting_if_changed(location):
        return cached_reader(key, location.root, make)


@contextlib.contextmanager
def _forgetting_if_changed(location: RemoteStore) -> Iterator[None]:
    """If a read finds another version of a file, the next try opens that."""
    try:
        yield
    except StoreError as error:
        if error.errno == errno.ESTALE:
            with _last_seen_lock:
                _last_seen.pop((location.root, location.connection.origin), None)
        raise
