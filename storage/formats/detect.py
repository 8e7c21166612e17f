"""Tells what kind of source a local path is."""

import os

from tilewright.core.errors import RefusedError
from tilewright.storage.formats.npy import Npy
from tilewright.storage.formats.tiff import TIFF_SUFFIXES, Tiff
from tilewright.storage.formats.tiff_stack import Slices, slice_names
from tilewright.storage.formats.video import VIDEO_SUFFIXES, Video
from tilewright.storage.formats.virtual_zarr import VirtualZarr
from tilewright.storage.stores.folder import Folder
from tilewright.storage.stores.store import METADATA_FILES, Store
from tilewright.storage.stores.zipped import Zipped

_ZIP_SUFFIXES = (".zip", ".ozx")
SUFFIXES = (*_ZIP_SUFFIXES, *TIFF_SUFFIXES, *VIDEO_SUFFIXES, ".npy")
# For a file whose name says nothing, such as the target of a link into a cache.
_SIGNATURES = {b"PK\3\4": ".zip", b"\x93NUM": ".npy", b"\x1aE\xdf\xa3": ".mkv", b"ftyp": ".mp4", b"RIFF": ".avi"}
_SIGNATURES |= dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), ".tif")


def detect_format(store: Store) -> Store:
    """The store through which to read what lies at this one's path."""
    if not isinstance(store, Folder):
        if any(part.lower().endswith(SUFFIXES) for part in store.root.split("/")[3:]) and not _is_zarr(store):
            raise RefusedError(f"{store} is not a Zarr store, and only those are read from a URL. Download it first.")
        return store
    path = store.root
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not os.path.isfile(path):
        is_stack = path == store.root and not _is_zarr(store) and os.path.isdir(path) and slice_names(path)
        return VirtualZarr.of(Slices, path) if is_stack else store
    inner, suffix = store.root[len(path) + 1 :], _suffix(path)
    if suffix in _ZIP_SUFFIXES:
        return Zipped(store.root, path)
    if suffix in TIFF_SUFFIXES:
        return VirtualZarr.of(Tiff, path, inner)
    if inner:
        raise RefusedError(f"{path} is a file, so there is no {inner} in it. Check the path.")
    if suffix in VIDEO_SUFFIXES:
        return VirtualZarr.of(Video, path)
    if suffix == ".npy":
        return VirtualZarr.of(Npy, path)
    raise RefusedError(f"{path} is not a Zarr array, nor a zip, TIFF, .npy or video file. Convert it to one of those.")


def _is_zarr(store: Store) -> bool:
    return any(store.version(name).size >= 0 for name in METADATA_FILES)


def _suffix(path: str) -> str:
    if (suffix := os.path.splitext(path)[1].lower()) in SUFFIXES:
        return suffix
    with open(path, "rb") as file:
        return _SIGNATURES.get(file.read(4)) or _SIGNATURES.get(file.read(4), "")
