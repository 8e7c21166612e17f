"""Has a release begin jobs whose meaning has since changed. Run it with that release: python meanings.py ARCHIVE.tar.xz

Each job has a folder with its sources, its half-finished output, `command.json`, and in `twin/` the output as the
release finishes it. That has no checkpoint.
"""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import rasterio
import tifffile
import xarray
import zarr
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from tilewright._cli import main
from tilewright.storage.folder_staging import FolderStaging
from tilewright.storage.sink import Sink

SMOOTH = "out.zarr uniform size=3 --chunks 4"
JOBS = {
    "packed-threshold": "run packed.zarr/v out.zarr threshold level=290",
    "packed-cast": "run packed32.zarr/v out.zarr cast dtype=float32",
    "packed-maximum": "run negative.zarr/v out.zarr maximum size=3",
    "packed-task": "run packed.zarr/v out.zarr steps.py:same",
    "packed-region": "run packed3.zarr/v out.zarr uniform size=3 --region :8,:8",
    "packed-pyramid": "run packed.zarr/v out.zarr copy --pyramid 1",
    "packed-stats": "stats packed.zarr/v --to out.json",
    "packed-measure": "measure labels.zarr packed.zarr/v --to out.csv",
    "packed-many": "run many/*.zarr out/{name}.zarr threshold level=290",
    "two-missing-values": "run two-missing.zarr/v out.zarr uniform size=3",
    "list-of-missing-values": "run listed-missing.zarr out.zarr uniform size=3",
    "unsigned": "run unsigned.zarr/v out.zarr uniform size=3",
    "nodata-option": "run least.zarr out.zarr uniform size=3 --nodata=-3.40282e+38",
    "float-region": "run floats.zarr out.zarr uniform size=3 --region :8,:8",
    "task-with-nan": "run nan.zarr/v out.zarr steps.py:shifted_sum gaussian sigma=0.5",
    "task-with-sentinel": "run sentinel.zarr/v out.zarr steps.py:shifted_sum",
    "task-with-context": "run sentinel.zarr/v out.zarr steps.py:filled",
    "task-on-labels": "run labels.zarr out.zarr steps.py:same --pyramid 1",
    "derivative": "run counts.zarr out.zarr gaussian sigma=1 order=0,1",
    "levels": "run levels.zarr/v out.zarr gaussian sigma=1",
    "other-grid": "run nan.zarr/v out.zarr steps.py:minus --input other=reversed.zarr/v",
    "other-crs-measure": "measure zones.tif utm.tif --to out.csv",
    "stale-attributes": "run placed.zarr out.zarr downsample factor=2 --chunks 2",
    "geotiff": f"run utm.tif {SMOOTH}",
    "geotiff-zarr-2": f"run utm.tif {SMOOTH} --zarr-format 2",
    "geotiff-pyramid": "run nodata.tif out.zarr copy --chunks 4 --pyramid 1",
    "geotiff-nodata": f"run nodata.tif {SMOOTH}",
    "geotiff-nodata-too-large": f"run too-large.tif {SMOOTH}",
    "geotiff-nodata-rounded": f"run rounded.tif {SMOOTH}",
    "geotiff-mask-band": f"run masked.tif {SMOOTH}",
    "geotiff-alpha": f"run alpha.tif {SMOOTH}",
    "geotiff-scale": "run scaled.tif out.zarr threshold level=50 --chunks 4",
    "geotiff-band-scales": f"run band-scales.tif {SMOOTH}",
    "geotiff-one-band-scaled": f"run one-scaled.tif {SMOOTH}",
    "geotiff-jpeg": "run jpeg.tif out.zarr copy --chunks 8",
    "geotiff-rotated": f"run rotated.tif {SMOOTH}",
    "geotiff-control-points": f"run points.tif {SMOOTH}",
    "geotiff-no-epsg-code": f"run sinusoidal.tif {SMOOTH}",
    "micro-manager": f"run s_MMStack.ome.tif {SMOOTH}",
    "folder-of-two-counts": f"run two-counts {SMOOTH}",
    "folder-with-a-gap": f"run gap {SMOOTH}",
    "rgb-to-ome-zarr": "run rgb.tif out.ome.zarr uniform size=3 --chunks 4",
    "channel-names": "run channels.ome.tif out.zarr copy --chunks 2,4,4 --pyramid 1",
    "inches": "run inches.tif out.zarr copy --chunks 4 --pyramid 1",
    "ome-0.4-with-dots": "run image.zarr out.zarr uniform size=3 --pyramid 1",
    "ome-0.4-from-zarr-3": "run counts.zarr out.zarr copy --pyramid 1 --zarr-format 2",
    "plate": "run plate.zarr out.zarr gaussian sigma=1 order=0,1 --pyramid 1",
}
# Jobs that are killed as they are about to write a file of this name, before any chunk.
KILLED_EARLY = {
    "before-coordinates": ("geotiff-zarr-2", "x/0"),
    "before-wells": ("plate", "B/2/.zattrs"),
    "before-array-metadata": ("geotiff", "band_data/zarr.json"),
}
FINISHED = {"nested-chunks": "run nested.zarr out.zarr copy"}

COUNTS = np.random.default_rng(0).integers(1, 200, (8, 8), dtype="u2")
GAPS = np.arange(64).reshape(8, 8) % 7 == 3
KELVIN = np.where(GAPS, np.nan, 280 + COUNTS / 10)
LEAST = np.where(GAPS, np.finfo("f4").min, COUNTS).astype("f4")
RGB = np.stack([COUNTS, COUNTS.T, 200 - COUNTS]).astype("u1")
PACKING = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 298.15, "_FillValue": -32767}


def array(path, values, **options):
    zarr.create_array(path, data=values, chunks=(4, 4), **options)


def dataset(path, values, attributes=None, *, zarr_format=2, reverse=False, **encoding):
    names = ("time", "level", "lat", "lon")[-values.ndim :]
    coordinates = {name: np.arange(float(length)) for name, length in zip(names, values.shape, strict=True)}
    if reverse:
        coordinates["lat"] = coordinates["lat"][::-1]
    made = xarray.Dataset({"v": (names, values, attributes)}, coordinates, {"title": "a test"})
    made.to_zarr(path, zarr_format=zarr_format, encoding={"v": {"chunks": (*values.shape[:-2], 4, 4), **encoding}})


def two_missing(path):
    dataset(path, np.where(GAPS.T, -999, KELVIN).astype("f4"))
    zarr.open_array(f"{path}/v").attrs["missing_value"] = -999
    zarr.consolidate_metadata(path)


def geotiff(path, values, mask=None, scales=None, **options):
    values = values if values.ndim == 3 else values[None]
    count, height, width = values.shape
    options = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500000, 0, -10, 4100000)} | options
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=values.dtype, **options) as file:
        file.write(values)
        if mask is not None:
            file.write_mask(mask)
        if scales:
            file.scales = scales


def nodata_text(path, text):
    keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)
    place = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)), (34735, "H", 12, keys)]
    tifffile.imwrite(path, LEAST, extratags=[(42113, "s", 0, text), *place], metadata=None)


def micro_manager(path):
    """Two times at two stage positions, with the header, summary and index that Micro-Manager writes."""
    summary = {"MicroManagerVersion": "2.0.0", "Frames": 2, "Positions": 2, "Channels": 1, "Slices": 1}
    summary |= {"Width": 8, "Height": 8, "PixelSize_um": 0.65, "PixelType": "GRAY16", "Prefix": "s"}
    text, plane_notes = json.dumps(summary).encode(), b'{"PixelSizeUm": 0.65} \0\0'
    data, index = bytearray(40) + text + bytes(len(text) % 2), b""
    first = len(data)
    for time, position in np.ndindex(2, 2):
        pixels = len(data) + 2 + 10 * 12 + 4
        tags = [(256, 4, 1, 8), (257, 4, 1, 8), (258, 3, 1, 16), (259, 3, 1, 1), (262, 3, 1, 1), (273, 4, 1, pixels)]
        tags += [(277, 3, 1, 1), (278, 3, 1, 8), (279, 4, 1, 128), (51123, 2, len(plane_notes) - 2, pixels + 128)]
        index += struct.pack("<5I", 0, 0, time, position, len(data))
        data += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        data += struct.pack("<I", 0 if time and position else pixels + 128 + len(plane_notes))
        data += (COUNTS + 1000 * position + time).astype("<u2").tobytes() + plane_notes
    data[:40] = b"II*\0" + struct.pack("<9I", first, 54773648, len(data), 483765892, 0, 99384722, 0, 2355492, len(text))
    Path(path).write_bytes(data + struct.pack("<II", 3453623, 4) + index)
    assert tifffile.TiffFile(path).series[0].kind == "mmstack"


def slices(path, names):
    os.mkdir(path)
    for number, name in enumerate(names):
        tifffile.imwrite(f"{path}/{name}.tif", COUNTS + 500 * number)


def image(path):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    levels = [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [0.5, 0.5]}]}]
    zarr.open_group(path, zarr_format=2).attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": levels}]
    array(f"{path}/0", COUNTS, zarr_format=2)


def plate(path):
    wells = [{"path": well, "rowIndex": n, "columnIndex": n} for n, well in enumerate(["A/1", "B/2"])]
    names = {"rows": [{"name": name} for name in "AB"], "columns": [{"name": name} for name in "12"]}
    root = zarr.open_group(path, zarr_format=2, attributes={"plate": {"version": "0.4", "wells": wells, **names}})
    for well in wells:
        root.create_group(well["path"], attributes={"well": {"version": "0.4", "images": [{"path": "0"}]}})
        image(f"{path}/{well['path']}/0")


def many(path):
    for name, values in {"a": COUNTS, "b": COUNTS.T}.items():
        array(f"many/{name}.zarr", values * 2, attributes={"scale_factor": 0.05, "add_offset": 280})


def nested(path):
    array(path, COUNTS, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"})
    document = json.loads(Path(path, ".zarray").read_text())
    del document["dimension_separator"]
    Path(path, ".zarray").write_text(json.dumps(document))


SCALE = [{"type": "scale", "scale": [0.5, 0.5], "input": "0", "output": "physical"}]
PLACED = {"ome": {"version": "0.6", "coordinateTransformations": SCALE}}
POINTS = [GroundControlPoint(row, column, 12 + column / 100, 45 - row / 100) for row in (0, 8) for column in (0, 8)]
WRITERS = {
    "packed.zarr": lambda path: dataset(path, KELVIN, {"units": "K"}, **PACKING),
    "packed3.zarr": lambda path: dataset(path, np.tile(KELVIN, (2, 1))[:12], zarr_format=3, **PACKING),
    "packed32.zarr": lambda path: dataset(path, KELVIN, **PACKING | {"dtype": "int32"}),
    "negative.zarr": lambda path: dataset(path, KELVIN, **PACKING | {"scale_factor": -0.01}),
    "two-missing.zarr": two_missing,
    "listed-missing.zarr": lambda path: array(
        path, np.where(GAPS, -999, COUNTS.astype("i2")), attributes={"missing_value": [-999, -888]}
    ),
    "unsigned.zarr": lambda path: dataset(path, COUNTS.astype("i1"), {"_Unsigned": "true"}),
    "least.zarr": lambda path: array(path, LEAST),
    "floats.zarr": lambda path: array(path, np.tile(COUNTS, (2, 1))[:12].astype("f4"), dimension_names=["y", "x"]),
    "nan.zarr": lambda path: dataset(path, KELVIN.astype("f4")),
    "reversed.zarr": lambda path: dataset(path, COUNTS.astype("f4"), reverse=True),
    "sentinel.zarr": lambda path: dataset(path, np.where(GAPS, -99, COUNTS.astype("i2")), _FillValue=-99),
    "labels.zarr": lambda path: array(
        path, np.where(COUNTS > 99, 90, 10).astype("u1"), attributes={"categorical": True}
    ),
    "counts.zarr": lambda path: array(path, COUNTS),
    "levels.zarr": lambda path: dataset(path, np.stack([COUNTS, COUNTS.T * 9])[None].astype("f4")),
    "placed.zarr": lambda path: array(path, COUNTS, attributes=PLACED),
    "nested.zarr": nested,
    "image.zarr": image,
    "plate.zarr": plate,
    "many": many,
    "utm.tif": lambda path: geotiff(path, COUNTS),
    "zones.tif": lambda path: geotiff(path, COUNTS // 64, crs="EPSG:32634"),
    "nodata.tif": lambda path: geotiff(path, np.where(GAPS, -9999.9, COUNTS).astype("f4"), nodata=-9999.9),
    "too-large.tif": lambda path: nodata_text(path, "-3.4028235e+38"),
    "rounded.tif": lambda path: nodata_text(path, "-3.40282e+38"),
    "masked.tif": lambda path: geotiff(path, RGB[0], mask=~GAPS),
    "alpha.tif": lambda path: geotiff(path, np.stack([*RGB, ~GAPS * np.uint8(255)]), photometric="RGB", alpha="YES"),
    "scaled.tif": lambda path: geotiff(path, COUNTS, scales=(0.5,)),
    "band-scales.tif": lambda path: geotiff(path, RGB[:2], scales=(0.01, 0.5)),
    "one-scaled.tif": lambda path: geotiff(path, RGB[:2], scales=(0.01, 1)),
    "jpeg.tif": lambda path: geotiff(path, np.tile(RGB, (2, 2)), compress="JPEG", photometric="YCBCR"),
    "rotated.tif": lambda path: geotiff(path, COUNTS, transform=Affine(10, 2, 500000, 2, -10, 4100000)),
    "points.tif": lambda path: geotiff(path, COUNTS, transform=None, crs="EPSG:4326", gcps=POINTS),
    "sinusoidal.tif": lambda path: geotiff(path, COUNTS, crs="+proj=sinu +R=6371007.181 +units=m"),
    "s_MMStack.ome.tif": micro_manager,
    "two-counts": lambda path: slices(path, [f"cells_t00{t}_z00{z}" for t, z in np.ndindex(2, 2)]),
    "gap": lambda path: slices(path, ["z003", "z004", "z006", "z007"]),
    "rgb.tif": lambda path: tifffile.imwrite(path, np.moveaxis(RGB, 0, -1), photometric="rgb"),
    "channels.ome.tif": lambda path: tifffile.imwrite(
        path, RGB[:2], metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    ),
    "inches.tif": lambda path: tifffile.imwrite(
        path, COUNTS, imagej=True, resolution=(300, 300), resolutionunit="INCH", metadata={"unit": "inch"}
    ),
    "steps.py": lambda path: shutil.copy(Path(__file__).with_name("meaning_tasks.py"), path),
}


def in_child(folder, work):
    """Does the work in a fork, which is quicker than a new process. Returns its exit status."""
    if (process := os.fork()) == 0:
        try:
            os.chdir(folder)
            work()
            os._exit(0)
        finally:  # It must not go on as the parent.
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def write_sources(command):
    for word in command.split():
        name = word.rpartition("=")[2].replace(":", "/").partition("/")[0]
        if name in WRITERS and not os.path.exists(name):
            WRITERS[name](name)
    Path("command.json").write_text(json.dumps(command.split()))


def die_half_way():
    """Kills the run once it has recorded half of its first stage. A stage of one block records nothing."""
    original, recorded = Sink.publish, []

    def publish(self, committed):
        part = committed[: self.ledger.total // 2 - len(recorded)]
        original(self, part)
        recorded.extend(part)
        if len(part) < len(committed):
            os.kill(os.getpid(), signal.SIGKILL)

    Sink.publish = publish


def die_before(path):
    original = FolderStaging.put

    def put(self, key, data):
        if self.store.path(key).endswith(f"/{path}"):
            os.kill(os.getpid(), signal.SIGKILL)
        original(self, key, data)

    FolderStaging.put = put


def run(folder, command, arrange_death=None):
    def work():
        if arrange_death:
            arrange_death()
        sys.argv = ["tilewright", *command.split(), "--inline", "--device", "cpu", "--quiet"]
        try:
            main()
        except SystemExit as end:
            os._exit(end.code or 0)

    assert in_child(folder, work) == (-signal.SIGKILL if arrange_death else 0), command


def make(folder, command, arrange_death):
    folder.mkdir()
    assert in_child(folder, lambda: write_sources(command)) == 0
    run(folder, command)
    if not arrange_death:
        return
    (folder / "twin").mkdir()
    for output in folder.glob("out*"):
        output.rename(folder / "twin" / output.name)
    for checkpoint in [*folder.glob("twin/*.checkpoint"), *folder.glob("twin/**/.tilewright")]:
        shutil.rmtree(checkpoint, ignore_errors=True)
    for name in "ab" if "*" in command else [""]:  # Each of many outputs is begun.
        run(folder, command.replace("*", name).replace("{name}", name), arrange_death)


sys.dont_write_bytecode = True
warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory(prefix="release-") as root:
    for name, command in JOBS.items():
        make(Path(root, name), command, die_half_way)
    for name, (job, path) in KILLED_EARLY.items():
        make(Path(root, name), JOBS[job], lambda path=path: die_before(path))
    for name, command in FINISHED.items():
        make(Path(root, name), command, None)
    anonymous = ["--owner=0", "--group=0", "--numeric-owner", "--pax-option=delete=atime,delete=ctime"]
    subprocess.run(
        ["tar", "--format=posix", "--sort=name", *anonymous, "-cJf", sys.argv[1], "-C", root, "."], check=True
    )
