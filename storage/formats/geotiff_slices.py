"""What a stack of TIFF slices needs for those that GDAL reads."""

import os

import xxhash

from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.raster_attributes import MASK
from tilewright.storage.formats.geotiff_files import files_beside, is_sidecar, sidecar_names
from tilewright.storage.stores.store import Version

_VALUE_ATTRIBUTES = ("_FillValue", "scale_factor", "add_offset", "units", MASK)


def value_attributes(attributes: Document) -> Document:
    """Those of a slice's attributes that say what its values stand for. All the slices must agree on them."""
    return {key: attributes[key] for key in _VALUE_ATTRIBUTES if key in attributes}


def with_sidecars(path: str, version: Version) -> Version:
    """A slice's version, made to change with its sidecars too."""
    sidecars = files_beside(path, sidecar_names(os.path.basename(path)))
    if not sidecars:
        return version
    versions = [version, *sidecars.values()]
    stamp = xxhash.xxh3_64_intdigest(ascii([(each.size, each.stamp) for each in versions]).encode())
    return Version(version.size, stamp, sum(each.ctime for each in versions) % (1 << 64))


def slices_described_by(path: str, suffixes: tuple[str, ...]) -> list[str]:
    """The paths of the TIFFs that a file is, or would be, a sidecar of."""
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        return []
    stems = [name[:end] for end, character in enumerate(name) if character in "._"]
    tiffs = files_beside(path, [stem + suffix for stem in stems for suffix in suffixes])
    return [f"{folder}/{tiff}" for tiff in tiffs if is_sidecar(f"{folder}/{tiff}", path)]
