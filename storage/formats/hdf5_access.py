"""Opens HDF5 files and their datasets through h5py, for the readers of HDF5, Imaris and NetCDF-4.

Edits are noticed by the size and times of one file. So whatever would be read from another file is refused here.
"""

import contextlib
import math
import os
import posixpath
import threading
from collections.abc import Iterator
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.formats.array_file import CHUNK_BYTES, import_optional
from tilewright.storage.formats.raw import contiguous_read_unit

_MAX_SOFT_LINKS = 16  # In one path, as in HDF5 itself.
# Handles that are open together share HDF5's caches, which could then outlive an edit. h5py runs one call at a time
# in any case.
_open_lock = threading.RLock()


@contextlib.contextmanager
def open_hdf5(path: str, extra: str = "hdf5") -> Iterator[Any]:
    """An open `h5py.File`. It is opened anew for each use, since an open file locks out its writers."""
    h5py = import_optional("h5py", extra, path)
    import_optional("hdf5plugin", extra, path)  # It registers its filters.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)  # Or each row of a contiguous dataset would cost a read of 64 KiB.
    with _open_lock:
        try:
            file = h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access))
        except BlockingIOError as error:
            raise OSError(error.errno, "Another program has it open for writing, and must close it", path) from None
        with file:
            yield file


def find_node(file: Any, path: str, inner_path: str) -> Any:
    """The group or dataset at a path within an open file, or None. Refuses a path that leads to another file."""
    h5py = import_optional("h5py", "hdf5", path)
    node, names, soft_links = file, inner_path.split("/"), 0
    while names:
        name = names.pop(0)
        if name in ("", "."):
            continue
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            return None
        if isinstance(link, h5py.ExternalLink):
            other_file = os.path.join(os.path.dirname(path), link.filename)
            target = posixpath.join(other_file, link.path.strip("/"), *names)
            raise RefusedError(
                f"{path}/{inner_path} is a link to another file, where edits would go unnoticed. Give {target} itself."
            )
        if isinstance(link, h5py.SoftLink):
            soft_links += 1
            if soft_links > _MAX_SOFT_LINKS:
                raise ValueError(f"the links at {inner_path} form a circle")
            node = file if link.path.startswith("/") else node
            names = [*link.path.split("/"), *names]
        else:
            node = node[name]
    return node


def require_readable(dataset: Any, path: str, *, allow_text: bool = False) -> None:
    """Refuses a dataset that holds no numbers, keeps them in other files, or needs a filter that is not installed."""
    h5py = import_optional("h5py", "hdf5", path)
    source = f"{path}{dataset.name}"
    if dataset.shape is None:
        raise RefusedError(f"{source} has no shape and no values. Choose another dataset.")
    is_number = dataset.dtype.kind in "biufc" and dataset.dtype.char not in "gG"  # Zarr has no long double.
    if not is_number and not (allow_text and h5py.check_string_dtype(dataset.dtype)):
        raise RefusedError(f"{source} holds {dataset.dtype}, which cannot be processed. Choose another dataset.")
    if dataset.is_virtual or dataset.external:
        kind = "is a virtual dataset" if dataset.is_virtual else "has external storage"
        raise RefusedError(
            f"{source} {kind}, so its values lie elsewhere, where an edit or a loss would go unnoticed. "
            "Copy them into an ordinary dataset, and give that."
        )
    properties = dataset.id.get_create_plist()
    for position in range(properties.get_nfilters()):
        number = properties.get_filter(position)[0]
        if not h5py.h5z.filter_avail(number):
            raise RefusedError(
                f"{source} needs HDF5 filter {number}, which neither h5py nor hdf5plugin has. "
                "Set HDF5_PLUGIN_PATH to the folder of its plug-in."
            )


def read_unit(dataset: Any) -> Shape:
    """The shape of the smallest box of a dataset that is worth a read: a chunk, or else a run of stored values.

    HDF5 decodes a filtered chunk whole, but reads any part of another.
    """
    itemsize = dataset.dtype.itemsize
    if dataset.chunks:
        is_small = math.prod(dataset.chunks) * itemsize <= CHUNK_BYTES
        if is_small or dataset.id.get_create_plist().get_nfilters():
            return tuple(dataset.chunks)
    return contiguous_read_unit(dataset.chunks or dataset.shape, itemsize)
