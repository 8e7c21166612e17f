"""The files that GDAL reads a raster from: the TIFF itself, and the sidecars beside it."""

import contextlib
import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO
from xml.etree import ElementTree

from tilewright.core.errors import RefusedError
from tilewright.storage.stores.folder import FolderStore, version_of
from tilewright.storage.stores.store import ABSENT, Extent, Version

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in either byte order.
_TIME_RESOLUTION_NS = 2 * 10**9  # Of the coarsest file systems.
_ERDAS_SIGNATURE = b"EHFA_HEADER_TAG"


def sidecar_names(name: str) -> list[str]:
    """The names under which GDAL looks for a file's metadata, mask, world file and RPCs. Their case may differ."""
    stem, suffix = os.path.splitext(name)
    world_suffixes = (f"{suffix[:2]}{suffix[-1]}w".lower(), f"{suffix}w".lower()) if suffix else ()
    endings = (*world_suffixes, ".wld", ".tab", ".aux", ".rpb", ".rpc", "_rpc.txt")
    names = [name + ending for ending in (".aux.xml", ".msk", ".msk.aux.xml", ".aux")]
    return [each for each in dict.fromkeys(names + [stem + ending for ending in endings]) if each != name]


class RasterFiles(ABC):
    """A TIFF and its sidecars, as they were when this was made."""

    path: str  # The TIFF's path or URL.
    name: str  # The last part of that.
    versions: dict[str, Version]  # By name: the TIFF, and then each sidecar that exists.

    @abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """Opens one of the files."""

    @abstractmethod
    def for_gdal(self, extents: Sequence[Extent] = ()) -> AbstractContextManager[str]:
        """A context in which GDAL finds the TIFF at the path that it gives. `extents` are what will be read of it."""

    @property
    def sidecars(self) -> list[str]:
        """The names of the sidecars that exist."""
        return list(self.versions)[1:]

    @property
    def mask_name(self) -> str | None:
        """The name of the file with the mask, if there is one."""
        return next((name for name in self.sidecars if name.lower().endswith(".msk")), None)

    def path_of(self, name: str) -> str:
        """The path or URL of a file beside the TIFF."""
        return self.path.removesuffix(self.name) + name

    def require_sound_sidecars(self) -> None:
        """Refuses a damaged sidecar, which GDAL would pass over in silence."""
        for name in self.sidecars:
            if name.lower().endswith(".xml"):
                with self.open(name) as file:
                    text = file.read().decode(errors="replace")  # GDAL takes any encoding.
                try:
                    ElementTree.fromstring(text)
                except ElementTree.ParseError as error:
                    raise self.damaged_sidecar(name, f"it is not valid XML ({error})") from None

    def damaged_sidecar(self, name: str, cause: object) -> RefusedError:
        """The error for a sidecar that cannot be used."""
        return RefusedError(
            f"Cannot read {self.path_of(name)}, which GDAL takes to describe {self.name}: {cause}. "
            "Restore that file, or remove it."
        )


class LocalFiles(RasterFiles):
    """Files in a folder, which GDAL reads by itself."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)
        self.versions = {self.name: version_of(os.stat(path))} | files_beside(path, sidecar_names(self.name))

    def open(self, name: str) -> IO[bytes]:
        return open(self.path_of(name), "rb")

    @contextlib.contextmanager
    def for_gdal(self, extents: Sequence[Extent] = ()) -> Iterator[str]:
        # GDAL opens these two with any driver, and a file of another format may lead it to a URL.
        for name, version in files_beside(self.path, [f"{self.name}.ovr", f"{self.name}.msk"]).items():
            with self.open(name) as file:
                if version.size and not file.read(16).startswith((*TIFF_SIGNATURES, _ERDAS_SIGNATURE)):
                    raise self.damaged_sidecar(name, "it is not a TIFF")
        yield self.path


def files_beside(path: str, names: Sequence[str]) -> dict[str, Version]:
    """The version of each file in a path's folder that has one of these names, in any case."""
    folder = FolderStore(os.path.dirname(path))
    spellings, is_whole = _spellings(folder, folder.version(""))
    listed = [spelling for name in names for spelling in spellings.get(name.lower(), ())]
    tried = sorted(listed if is_whole else {*names, *listed})
    versions = {name: folder.version(name) for name in tried if len(os.fsencode(name)) <= 255}
    return {
        name: version for name, version in versions.items() if version != ABSENT and os.path.isfile(folder.path(name))
    }


@functools.lru_cache(8)
def _spellings(folder: FolderStore, version: Version) -> tuple[dict[str, list[str]], bool]:
    """A folder's names by their lower case, and whether it surely has no others while it has this version."""
    is_settled = time.time_ns() - version.ctime > _TIME_RESOLUTION_NS  # Or a further change may keep its times.
    spellings: dict[str, list[str]] = {}
    try:
        for name in folder.names():
            spellings.setdefault(name.lower(), []).append(name)
    except PermissionError:
        return {}, False
    return spellings, is_settled


def is_sidecar(source: str, path: str) -> bool:
    """Whether GDAL reads the file at `path` along with `source`, or would if it existed."""
    folder, name = os.path.split(source)
    names = sidecar_names(name)
    if os.path.dirname(path) == folder and os.path.basename(path).lower() in map(str.lower, names):
        return True
    return any(os.path.realpath(f"{folder}/{sidecar}") == path for sidecar in files_beside(source, names))


def require_no_sidecars_of_link(link: str) -> None:
    """Refuses a link that has sidecars of its own. GDAL would use them, but a source is known by its real path."""

    def real_sidecars(path: str) -> set[str]:
        folder, name = os.path.split(path)
        return {os.path.realpath(f"{folder}/{sidecar}") for sidecar in files_beside(path, sidecar_names(name))}

    real = os.path.realpath(link)
    if own := real_sidecars(os.path.abspath(link)) - real_sidecars(real):
        raise RefusedError(
            f"{link} is a link to {real}, which does not have its sidecar {min(own)} beside it. "
            "Copy the file and its sidecars into one folder."
        )
