"""Detects the format of a source, and gives the store that reads it.

Formats are recognised by what the readers in `registry.py` state. A zip has no reader, since it holds a Zarr store. A
NetCDF file and a pattern of slices get stores of their own. A GeoTIFF is recognised as a TIFF, and then handed to a
reader of its own.
"""

import os

from tilewright.core.errors import RefusedError
from tilewright.storage.formats import registry
from tilewright.storage.formats.array_file import ArrayFile
from tilewright.storage.formats.geotiff.files import require_no_sidecars_of_link
from tilewright.storage.formats.geotiff.reader import GeoTiff, geotiff_reader
from tilewright.storage.formats.geotiff.remote import RemoteRaster
from tilewright.storage.formats.netcdf.reader import is_netcdf
from tilewright.storage.formats.netcdf.store import NetcdfStore
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.formats.slices.pattern_source import open_pattern
from tilewright.storage.formats.tiff.reader import TiffImage
from tilewright.storage.formats.virtual_zarr import VirtualZarr
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.remote.stores import RemoteStore
from tilewright.storage.stores.store import METADATA_FILES, Store
from tilewright.storage.stores.zipped import ZipStore

_ZIP_SUFFIXES = (".zip", ".ozx")
_ZIP_SIGNATURE = b"PK\3\4"
_SIGNATURE_OFFSETS = (0, 4)  # An MP4 file begins with a length of four bytes, and its signature follows that.
_HEADER_BYTES = 512  # How much of a file is read to find its signature.

# The suffixes of all the kinds of file that can be a source.
SOURCE_SUFFIXES = (*_ZIP_SUFFIXES, *(suffix for reader in registry.READERS for suffix in reader.suffixes))
# The suffixes of the files in which a path may go on, zips aside.
INNER_PATH_SUFFIXES = tuple(
    suffix for reader in registry.READERS if reader.takes_inner_path for suffix in reader.suffixes
)


def detect_format(store: Store, reading: Reading = DEFAULT_READING) -> Store:
    """The store through which to read what lies at this one's path. For plain Zarr that is the same store."""
    if not isinstance(store, FolderStore):
        return _remote_source(store, reading)
    path = store.root
    while not os.path.lexists(path):  # The location may go on inside a file, as in data.zip/array.
        path = os.path.dirname(path)
    if os.path.isfile(path):
        return _file_store(store.root, path, reading)
    if slices := open_pattern(store.root, reading):
        return slices
    if path == store.root and not _is_zarr(store) and os.path.isdir(path):
        for reader in registry.READERS:
            if reader.reads_folder(path):
                return VirtualZarr.from_file(reader.reader_for(path, reading), path)
    return store


def _remote_source(store: Store, reading: Reading) -> Store:
    """The store for a URL. Of files it takes a GeoTIFF alone, but a Zarr store may have any suffix."""
    if isinstance(store, RemoteStore) and store.locate("").lower().endswith(TiffImage.suffixes):
        try:
            return RemoteRaster.at(store, reading)
        except FileNotFoundError:
            if not _is_zarr(store):
                raise RefusedError(f"There is no file at {store}. Check the URL.") from None
    path_parts = store.root.split("/")[3:]  # After the scheme and the host.
    if any(part.lower().endswith((*SOURCE_SUFFIXES, ".n5")) for part in path_parts) and not _is_zarr(store):
        raise RefusedError(
            f"{store} is not a Zarr store or a GeoTIFF, and only those are read from a URL. Download it first."
        )
    return store


def _is_zarr(store: Store) -> bool:
    return any(store.version(name).size >= 0 for name in METADATA_FILES)


def _file_store(location: str, path: str, reading: Reading) -> Store:
    """The store for the file at `path`. `location` is that path, with or without an inner path after it."""
    inner_path = location[len(path) + 1 :]
    reader = _match_suffix(path) or _match_signature(path)
    if reader is not None and issubclass(reader, ZipStore):
        return ZipStore(location, path)
    if is_netcdf(reader, path):
        return NetcdfStore.from_file(path, inner_path)
    if inner_path and (reader is None or not reader.takes_inner_path):
        raise RefusedError(f"{path} is a file, so there is no {inner_path} in it. Check the path.")
    if reader is None:
        *names, last_name = ["zip", *(known.format_name for known in registry.READERS if known.format_name)]
        raise RefusedError(
            f"{path} is not a Zarr array, nor a {', '.join(names)} or {last_name} file. Convert it to one of those."
        )
    through_gdal = geotiff_reader(path, reading) if reader is TiffImage else None
    return VirtualZarr.from_file(through_gdal or reader.reader_for(path, reading), path, inner_path)


def require_same_as_link(link: str, store: Store, reading: Reading) -> None:
    """Refuses a TIFF that is given by a link, if GDAL would read more there than at the file's real path."""
    is_tiff = isinstance(store, VirtualZarr) and issubclass(store.reader_class, TiffImage | GeoTiff)
    if is_tiff and not reading.format_1 and os.path.islink(link):
        require_no_sidecars_of_link(link)


def _match_suffix(path: str) -> type[ArrayFile] | type[ZipStore] | None:
    """The class that reads a file, going by its name."""
    name = os.path.basename(path).lstrip(".").lower()  # The dot that hides a file begins no suffix.
    if name.endswith(_ZIP_SUFFIXES):
        return ZipStore
    return next((reader for reader in registry.READERS if name.endswith(reader.suffixes)), None)


def _match_signature(path: str) -> type[ArrayFile] | type[ZipStore] | None:
    """The class that reads a file, going by its first bytes.

    This is for a file whose name says nothing, such as the target of a link into a cache.
    """
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    for offset in _SIGNATURE_OFFSETS:
        if header.startswith(_ZIP_SIGNATURE, offset):
            return ZipStore
        for reader in registry.READERS:
            if header.startswith(reader.signatures, offset):
                return reader
    return None
