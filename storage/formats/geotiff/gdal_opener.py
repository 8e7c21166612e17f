"""Lets GDAL read files that Python serves, so that each request is made by Tilewright's own stores."""

import atexit
import contextlib
import contextvars
import functools
import importlib
import io
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from tilewright.storage.formats.array_file import import_optional

# The files of a folder by name, each with its size and the function that opens it.
Folder = Mapping[str, tuple[int, Callable[[], IO[bytes]]]]

_ANCHOR = "anchor/anchor.tif"
_folders: dict[str, Folder] = {}
_numbers = itertools.count()
_lock = threading.Lock()


@contextlib.contextmanager
def serving(folder: Folder, source: str) -> Iterator[str]:
    """A context in which GDAL, on this thread, finds these files in the folder whose path it gives."""
    import_optional("rasterio", "tiff", source)
    with _lock:
        prefix, context = _file_system()
        name = str(next(_numbers))
    _folders[name] = folder
    # rasterio finds an opener through context variables, of which the files that are open must be the thread's own.
    tokens = [variable.set(dict(value)) for variable, value in context.items() if isinstance(value, dict)]
    try:
        yield prefix + name
    finally:
        for token in tokens:
            token.var.reset(token)
        del _folders[name]


@functools.cache
def _file_system() -> tuple[str, contextvars.Context]:
    """The prefix of the served folders, and the context in which rasterio knows of it.

    rasterio adds a file system to GDAL for each dataset that has an opener, which is not safe while other threads
    read. So there is one for the process, which lasts as long as a tiny dataset, the anchor, stays open.
    """
    rasterio = importlib.import_module("rasterio")
    session = rasterio.session.DummySession()
    context = contextvars.Context()
    opener = type("Opener", (_Opener, importlib.import_module("rasterio.abc").FileContainer), {})()
    with rasterio.Env(session=session), rasterio.MemoryFile() as file:
        transform = rasterio.Affine.translation(1, 1)
        file.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8", transform=transform).close()
        data = file.read()
        _folders["anchor"] = {"anchor.tif": (len(data), lambda: io.BytesIO(data))}
        anchor = context.run(rasterio.open, _ANCHOR, driver="GTiff", opener=opener)
    atexit.register(context.run, anchor.close)
    return anchor.name.removesuffix(_ANCHOR), context


class _Opener:
    """rasterio's `FileContainer`, for the folders that are being served."""

    def open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if mode not in ("r", "rb"):
            raise PermissionError(path)
        return self._file(path)[1]()

    def size(self, path: str) -> int:
        return self._file(path)[0] if self.isfile(path) else 0

    def isfile(self, path: str) -> bool:
        folder, _, name = path.partition("/")
        return name in _folders.get(folder, ())

    def isdir(self, path: str) -> bool:
        return path in _folders

    def ls(self, path: str) -> list[str]:
        return list(_folders.get(path, ()))

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)

    def _file(self, path: str) -> tuple[int, Callable[[], IO[bytes]]]:
        if not self.isfile(path):
            raise FileNotFoundError(path)
        folder, _, name = path.partition("/")
        return _folders[folder][name]
