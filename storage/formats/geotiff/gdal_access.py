"""Opens TIFF files with GDAL, in a way that is safe across threads and sends no request of GDAL's own."""

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.storage.formats.array_file import import_optional

# These hold whatever the environment says, so that the driver and every worker read the same.
_SETTINGS = {
    "GDAL_PAM_ENABLED": "YES",
    "GDAL_DISABLE_READDIR_ON_OPEN": "FALSE",
    "GTIFF_IGNORE_READ_ERRORS": "NO",
}
# The warnings with which GDAL's codecs say that they have made pixels up, as JPEG does with grey.
_DAMAGE_WARNING = re.compile("corrupt|premature|discarding|bad code", re.IGNORECASE)
_LOGGERS = ("rasterio._err", "rasterio._env")
_thread = threading.local()  # Its `messages` are GDAL's within `raising_logged_damage`, and otherwise None.


@contextlib.contextmanager
def open_raster(gdal_path: str, source: str, **options: str) -> Iterator[Any]:
    """A rasterio dataset for this thread alone. Closing it frees the blocks that GDAL has cached.

    `source` names the file in messages, and `options` are the GTiff driver's.
    """
    rasterio = import_optional("rasterio", "tiff", source)
    # A filter for this package's calls alone, since `catch_warnings` is not safe across threads.
    for category in (rasterio.errors.NotGeoreferencedWarning, rasterio.errors.NodataShadowWarning):
        warnings.filterwarnings("ignore", category=category, module=re.escape(__name__.rpartition(".")[0]))
    try:
        with (
            rasterio.Env(session=rasterio.session.DummySession(), **_SETTINGS),
            rasterio.io.DatasetReader(gdal_path, driver="GTiff", sharing=False, NUM_THREADS="1", **options) as raster,
        ):
            # GDAL would open that with any driver, and at any URL, as soon as it is asked for a mask.
            if "overview_file" in map(str.lower, raster.tags(ns="OVERVIEWS")):
                raise RefusedError(
                    f"{source} names another file as its OVERVIEW_FILE, which GDAL would open wherever it is. "
                    "Remove that item from its metadata, or copy the image with `gdal_translate`."
                )
            yield raster
    except rasterio.errors.RasterioError as error:
        cause: BaseException = error
        while cause.__cause__:  # The first of GDAL's errors says the most.
            cause = cause.__cause__
        raise ValueError(str(cause).replace(gdal_path, source)) from None


@contextlib.contextmanager
def raising_logged_damage() -> Iterator[None]:
    """Raises ValueError at the end of the block if GDAL warned on this thread that a tile is damaged."""
    for logger in map(logging.getLogger, _LOGGERS):
        logger.addFilter(_intercept)
        logger.disabled = False
        if not logger.isEnabledFor(logging.WARNING):
            logger.setLevel(logging.WARNING)
    messages: list[str] = []
    _thread.messages = messages
    try:
        yield
    finally:
        _thread.messages = None
    if damage := next(filter(_DAMAGE_WARNING.search, messages), None):
        raise ValueError(damage.removeprefix("CPLE_AppDefined").lstrip(": "))


def _intercept(record: logging.LogRecord) -> bool:
    """A log filter, which collects the warnings of such a block, and leaves the rest to the level that the user set."""
    messages = getattr(_thread, "messages", None)
    if messages is None or record.levelno < logging.WARNING:
        return logging.getLogger("rasterio").isEnabledFor(record.levelno)
    messages.append(record.getMessage())
    return False
