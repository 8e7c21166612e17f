"""The program in which GDAL turns a plain TIFF into a Cloud-Optimized GeoTIFF. It imports nothing of Tilewright's.

Its argument is a JSON file that describes the task. It ends early if its standard input closes, as it does when the
export is killed.
"""

import importlib
import json
import logging
import os
import sys
import threading
import warnings
from typing import Any

_CACHE_BYTES = 128 << 20
_MAX_THREADS = 4


class _Errors(logging.Handler):
    """Collects GDAL's errors, which rasterio only logs if the call that met them returns a result."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or "GDAL signalled an error" in str(record.msg):
            self.messages.append(record.getMessage())


def convert(task: dict[str, Any]) -> None:
    """Georeferences the plain TIFF, and copies it with its overviews."""
    rasterio = importlib.import_module("rasterio")
    copy = importlib.import_module("rasterio.shutil").copy
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
        with rasterio.open(task["plain"], "r+") as plain:
            if task["crs"]:
                plain.crs = rasterio.crs.CRS.from_wkt(task["crs"])
            if task["transform"]:
                plain.transform = rasterio.Affine(*task["transform"])
            known = rasterio.enums.ColorInterp
            if task["colours"] and set(task["colours"]) <= set(known.__members__) - {"palette"}:
                plain.colorinterp = [known[colour] for colour in task["colours"]]
            _set_extras(rasterio, plain, task)
        copy(
            task["plain"],
            task["path"],
            driver="COG",
            COMPRESS="DEFLATE",
            BLOCKSIZE=task["block"],
            OVERVIEWS="FORCE_USE_EXISTING",
            BIGTIFF="IF_SAFER",
            NUM_THREADS=min(os.cpu_count() or 1, _MAX_THREADS),
        )


def _set_extras(rasterio: Any, plain: Any, task: dict[str, Any]) -> None:
    if task["palette"]:
        plain.write_colormap(1, {value: tuple(bytes.fromhex(colour)) for value, colour in enumerate(task["palette"])})
    for name in ("units", "scales", "offsets"):
        if task.get(name):
            setattr(plain, name, task[name])
    for band, items in enumerate(task["metadata"]):  # Band 0 is the file.
        plain.update_tags(band, **{key: value for key, value in items.items() if key not in ("bidx", "ns")})
    if task["is_point"]:
        plain.update_tags(AREA_OR_POINT="Point")
    if task.get("rpcs"):
        plain.rpcs = importlib.import_module("rasterio.rpc").RPC(**task["rpcs"])
    if task.get("gcps") and not task["transform"]:  # A GeoTIFF has one or the other.
        points = [rasterio.control.GroundControlPoint(**point) for point in task["gcps"]["points"]]
        wkt = task["crs"] or task["gcps"].get("crs")
        plain.gcps = points, rasterio.crs.CRS.from_wkt(wkt) if wkt else rasterio.crs.CRS()


def _exit_when_input_closes() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    """Does the task that the argument names, and exits with the first error as its message."""
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    warnings.simplefilter("ignore")
    errors = _Errors()
    logger = logging.getLogger("rasterio")
    logger.setLevel(logging.INFO)
    logger.addHandler(errors)
    with open(sys.argv[1]) as file:
        convert(json.load(file))
    if errors.messages:
        sys.exit(errors.messages[0])


if __name__ == "__main__":
    main()
