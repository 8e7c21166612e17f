"""TIFF, .npy and video files as sources."""

import hashlib
import json
import pickle
import random
import sys

import numpy as np
import pytest
import scipy.ndimage
import xarray
import zarr
from support import DATA, assert_same, needs_data, noise, read, run

import tilewright as tw
from tilewright.storage.arrays.chunk_batch import read_batch
from tilewright.storage.arrays.source import Source
from tilewright.storage.formats import array_file, video
from tilewright.storage.locations import source_at


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small files have many chunks, ragged ones too."""
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 16 << 10)
    monkeypatch.setattr(video, "CHUNK_BYTES", 32 << 10)


@pytest.fixture
def tifffile():
    return pytest.importorskip("tifffile")


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [((9, 50, 70), ">i4", "C"), ((9, 50, 70), "f4", "F"), ((5, 3000), "c8", "C"), ((), "f8", "C"), ((3, 0), "?", "C")],
)
def test_npy(shape, dtype, order, tmp_path, output):
    data = noise(shape, np.dtype(dtype).newbyteorder("="))
    np.save(tmp_path / "a.npy", np.array(data, dtype, order=order))
    run(tmp_path / "a.npy", output, tw.ops.copy)
    assert_same(read(output), np.asarray(data))
    assert type(zarr.open_array(output).compressors[0]).__name__ == "ZstdCodec"


def test_a_file_is_resumed_followed_and_overwritten_like_any_source(tmp_path, output):
    np.save(path := tmp_path / "a.npy", noise((200, 90)))
    total = run(path, output, tw.ops.copy).objects.total
    assert (total > 1, run(path, output, tw.ops.copy).objects.computed) == (True, 0)
    np.save(path, data := noise((200, 90), seed=1))
    assert run(path, output, tw.ops.copy).objects.computed == total
    assert_same(read(output), data)
    run(path, output, tw.ops.maximum(size=3), overwrite=True)
    assert_same(read(output), scipy.ndimage.maximum_filter(data, 3))
    stored = json.loads((output / ".tilewright/job.json").read_text())["sources"]["source"]["path"]
    assert source_at(stored) == pickle.loads(pickle.dumps(source_at(path)))


def test_files_serve_in_a_pattern_and_as_a_mask(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.in.npy", data := noise((200, 90)))
    np.save(tmp_path / "mask.npy", np.array([[True], [False]]))
    run(tmp_path / "*.in.npy", tmp_path / "out/{name}.zarr", tw.ops.copy, mask=tmp_path / "mask.npy", chunks=(50, 90))
    data[100:] = 0
    for name in "ab":
        assert_same(read(tmp_path / f"out/{name}.in.zarr"), data)


def test_a_chunk_is_read_into_a_buffer_as_for_a_gpu(tmp_path):
    np.save(path := tmp_path / "a.npy", data := noise(90))
    store, buffer = source_at(path), np.zeros(200, "u1")
    source = Source(store, store.layout)
    ((_, stored),) = read_batch(source, np.arange(1), buffer).contents()
    assert stored == buffer[:180].tobytes() == data.tobytes()


def test_a_file_that_changes_its_type_during_a_run_is_not_read_as_planned(tmp_path):
    np.save(path := tmp_path / "a.npy", noise(9, "int32"))
    store = source_at(path)
    np.save(tmp_path / "b.npy", noise(10, "float32"))
    (tmp_path / "b.npy").replace(path)
    with pytest.raises(tw.FailedError, match="changed its shape, type or tiling"):
        store.open("c/0")


def test_files_that_cannot_be_read_are_refused_by_name(tmp_path, output, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}, 1]))
    np.save(tmp_path / "short.npy", noise(900))
    cut(tmp_path / "short.npy", 0.9)
    for name in ("a.png", "a.tif", "a.mp4"):
        (tmp_path / name).write_text("text")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setitem(sys.modules, "av", None)
    for name, message in {
        "objects.npy": "holds object",
        "short.npy": r"short\.npy, which may be cut short",
        "a.png": "not a Zarr array, nor a zip",
        "a.tif": r'pip install "\.\[tiff\]"',
        "a.mp4": r'pip install "\.\[video\]"',
    }.items():
        with pytest.raises(tw.RefusedError, match=message):
            run(tmp_path / name, output, tw.ops.copy)
    assert not output.exists()


GREY = {"photometric": "minisblack"}
TIFFS = {
    "plain": ((5, 70, 90), "zyx", GREY),
    "big-endian BigTIFF": ((5, 70, 90), "zyx", {**GREY, "bigtiff": True, "byteorder": ">"}),
    "strips": ((5, 70, 90), "zyx", {**GREY, "compression": "zlib", "predictor": True, "rowsperstrip": 3}),
    "tiles": ((5, 70, 90), "zyx", {**GREY, "compression": "zlib", "tile": (16, 32), "metadata": None}),
    "deep tiles": ((5, 70, 90), "zyx", {**GREY, "tile": (2, 16, 16), "volumetric": True}),
    "RGB": ((2, 70, 90, 3), "zyxc", {"photometric": "rgb", "compression": "zlib", "rowsperstrip": 8}),
    "planar RGB": ((3, 70, 90), "cyx", {"photometric": "rgb", "planarconfig": "separate", "tile": (32, 32)}),
    "ImageJ, one page": ((2, 3, 70, 90), "tcyx", {"imagej": True, "truncate": True, "metadata": {"axes": "TCYX"}}),
    "axes of length 1": ((2, 1, 70, 1), "tzyx", {**GREY, "compression": "zlib", "metadata": {"axes": "TZYX"}}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_every_kind_of_tiff(kind, tifffile, tmp_path, output):
    shape, axes, options = TIFFS[kind]
    tifffile.imwrite(tmp_path / "a.tif", data := noise(shape), **options)
    run(tmp_path / "a.tif", output, tw.ops.copy)
    assert_same(read(output), data)
    assert zarr.open_array(output).metadata.dimension_names == tuple(axes)


@pytest.mark.parametrize("compression", ["lzw", "jpeg"])
def test_tiffs_from_libtiff(compression, tifffile, tmp_path, output):
    pytest.importorskip("imagecodecs")
    image = pytest.importorskip("PIL.Image").fromarray(noise((70, 90, 3), "uint8"))
    image.save(tmp_path / "a.tif", compression=compression.replace("lzw", "tiff_lzw"), strip_size=4096)
    run(tmp_path / "a.tif", output, tw.ops.copy)
    assert_same(read(output), tifffile.imread(tmp_path / "a.tif"))


def test_an_ome_tiff_keeps_its_channels_apart_and_its_pixel_sizes(tifffile, tmp_path, output):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        file.write(noise((8, 8)), metadata={"PhysicalSizeX": 9})
        sizes = {"axes": "CZYX", "PhysicalSizeX": 0.25, "PhysicalSizeZ": 300, "PhysicalSizeZUnit": "nm"}
        file.write(data := noise((2, 5, 40, 50)), metadata=sizes, tile=(16, 16), subifds=1, **GREY)
        file.write(data[..., ::2, ::2], subfiletype=1, **GREY)
    with pytest.raises(tw.RefusedError, match="It has 2: 0 is 8,8; 1 is 2,5,40,50"):
        run(path, output, tw.ops.copy)
    run(path / "1", output, tw.ops.maximum(size=3))
    assert_same(read(output), scipy.ndimage.maximum_filter(data, (1, 3, 3, 3)))
    attributes = zarr.open_array(output).attrs
    assert attributes["pixel_size"] == {"z": 300, "x": 0.25}
    assert attributes["pixel_size_units"] == {"z": "nm", "x": "µm"}


@pytest.mark.parametrize(
    ("stated", "sizes", "units"),
    [
        ({"unit": "micron", "spacing": 1.5, "finterval": 2}, [2, 1.5, 0.5, 0.25], ["s", "µm", "µm", "µm"]),
        ({"unit": r"\u00B5m", "zunit": "nm"}, [1, 0.5, 0.25], ["nm", "µm", "µm"]),
        ({}, [], []),
    ],
)
def test_an_imagej_tiff_keeps_its_calibration(stated, sizes, units, tifffile, tmp_path, output):
    metadata = {"axes": "TZYX", **stated}
    tifffile.imwrite(path := tmp_path / "a.tif", noise((2, 5, 8, 8)), imagej=True, resolution=(4, 2), metadata=metadata)
    run(path, output, tw.ops.copy)
    attributes = zarr.open_array(output).attrs
    for name, values in (("pixel_size", sizes), ("pixel_size_units", units)):
        assert attributes.get(name, {}) == dict(zip("xyzt", values[::-1], strict=False))


@pytest.mark.parametrize("kind", [*TIFFS, "OME"])
def test_a_tiff_that_is_cut_short_is_refused(kind, tifffile, tmp_path):
    shape, _, options = TIFFS.get(kind, ((5, 70, 90), "", {"ome": True, **GREY}))
    for share in (0.002, 0.3, 0.61, 0.9):
        tifffile.imwrite(path := tmp_path / f"{share}.tif", noise(shape), **options)
        cut(path, share)
        with pytest.raises(tw.RefusedError, match=f"{share}.tif, which may be cut short"):
            source_at(path)


def test_a_corrupt_tile_is_named(tifffile, tmp_path, output):
    tifffile.imwrite(path := tmp_path / "a.tif", noise((200, 200)) % 9, compression="zlib", tile=(64, 64))
    content = path.read_bytes()
    path.write_bytes(content[:2000] + bytes(50) + content[2050:])
    with pytest.raises(tw.FailedError, match=r"a\.tif is corrupt within \[0:"):
        run(path, output, tw.ops.copy)


@pytest.mark.parametrize("name", ["a_z{z}_ch0{c}.tif", "C{c}-a{z}.tif", "t{z}c{c}.tif"])
def test_a_folder_with_part_of_a_channel_is_not_taken_for_one_stack(name, tifffile, tmp_path, output):
    (folder := tmp_path / "stack").mkdir()
    for z in range(2):
        tifffile.imwrite(folder / name.format(z=z, c=0), noise((8, 8)))
    run(folder, output, tw.ops.copy)
    tifffile.imwrite(folder / name.format(z=0, c=1), noise((8, 8)))
    with pytest.raises(tw.RefusedError, match="lacks the file for"):
        run(folder, output, tw.ops.copy, overwrite=True)


def test_a_folder_of_slices_in_natural_order(tifffile, tmp_path, output):
    (folder := tmp_path / "stack").mkdir()
    (folder / "notes.txt").touch()
    for z, plane in enumerate(data := noise((12, 40, 50))):
        tifffile.imwrite(folder / f"z{z}.tif", plane, compression="zlib" if z % 2 else None)
    run(folder, output, tw.ops.copy)
    assert_same(read(output), data)
    data[10] = 3
    tifffile.imwrite(folder / "z10.tif", data[10])
    objects = run(folder, output, tw.ops.copy).objects
    assert (objects.computed, objects.total) == (2, 6)
    assert_same(read(output), data)
    tifffile.imwrite(folder / "z5.tif", data[5, 1:])
    with pytest.raises(tw.FailedError, match=r"z5\.tif is 39,50 uint16, but z0\.tif is 40,50"):
        run(folder, output, tw.ops.copy)
    cut(folder / "z5.tif", 0.5)
    with pytest.raises(tw.FailedError, match=r"z5\.tif: it has"):
        run(folder, output, tw.ops.copy)


def test_a_first_slice_that_is_damaged_after_its_folder_was_opened_is_refused(tifffile, tmp_path):
    (folder := tmp_path / "stack").mkdir()
    for z, plane in enumerate(noise((3, 40, 50))):
        tifffile.imwrite(folder / f"z{z}.tif", plane)
    store = source_at(folder)
    cut(folder / "z0.tif", 0.5)  # That changes neither the size nor the time of the folder.
    message = r"stack, which may be cut short or corrupt: z0\.tif: it has"
    with pytest.raises(tw.RefusedError, match=message):
        source_at(folder)
    with pytest.raises(tw.FailedError, match=message):
        list(store.walk("c", 3))


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
@pytest.mark.parametrize(
    ("crs", "point", "turn"), [("EPSG:32618", "Area", 0), ("EPSG:4326", "Point", 0), ("EPSG:4326", "Point", 0.125)]
)
def test_a_geotiff_keeps_its_place_and_its_gaps(crs, point, turn, tifffile, tmp_path, output):
    rasterio = pytest.importorskip("rasterio")
    transform = rasterio.Affine(0.5, turn, 10, turn, -0.25, 50)
    profile = {"width": 90, "height": 70, "count": 2, "dtype": "int16", "nodata": -9999, "sparse_ok": True}
    tiles = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"}
    with rasterio.open(path := tmp_path / "a.tif", "w", crs=crs, transform=transform, **profile, **tiles) as file:
        file.update_tags(AREA_OR_POINT=point)
        file.scales = (0.5, 0.5)
        file.write(noise((2, 40, 90), "int16"), window=((0, 40), (0, 90)))
    run(path, output, tw.ops.copy, zarr_format=2)
    array = output / "band_data"
    with rasterio.open(path) as before, rasterio.open(output) as after:
        assert_same(after.read(), before.read())
        assert (after.crs, after.nodata, after.scales) == (before.crs, -9999, (0.5, 0.5))
        assert zarr.open_array(array).attrs["spatial:transform"] == pytest.approx(before.transform[:6])
        if not turn:
            assert after.transform.almost_equals(before.transform)
            run(path, other := tmp_path / "other.zarr", tw.ops.copy)
            cell = xarray.open_zarr(other, chunks=None)["band_data"][0, 60, 7]
            assert (cell.x, cell.y, cell.isnull()) == (*before.xy(60, 7), True)


@needs_data
def test_public_tiffs_keep_their_values(tifffile, fresh, monkeypatch):
    monkeypatch.undo()
    expected = {name: f for name, f in json.loads((DATA / "expected.json").read_text()).items() if name[-4:] == ".tif"}
    assert len(expected) == 3
    for name, facts in expected.items():
        run(DATA / name, output := fresh(), tw.ops.copy)
        assert list((values := read(output / "band_data" if "rasterio" in name else output)).shape) == facts["shape"]
        assert hashlib.sha256(values.tobytes()).hexdigest() == facts["sha256"], name


def film(path, codec, count=60, pixels="yuv420p", container=None, **options):
    """Writes a video whose frames all differ, and returns them as decoded from the start."""
    av = pytest.importorskip("av")
    scene = scipy.ndimage.gaussian_filter(noise((48, 400, 3), "uint8"), (1, 1, 0))
    with av.open(path, "w", options=container or {}) as file:
        stream = file.add_stream(codec, rate=25, width=64, height=48, pix_fmt=pixels, options={"g": "12", **options})
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(scene[:, number : number + 64].copy(), format="rgb24")
            frame.pts = number + number // 7 * (path.suffix == ".mkv")  # A rate that varies.
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    with av.open(path) as file:
        wanted = pixels if pixels.startswith("gray") else "rgb24"
        return np.stack([frame.to_ndarray(format=wanted) for frame in file.decode(video=0)])


VIDEOS = {
    "b-frames.mp4": ("libx264", {"x264-params": "bframes=3:b-adapt=0"}),
    "open-groups.mkv": ("libx264", {"x264-params": "bframes=3:b-adapt=0:open-gop=1"}),
    "open-groups.mp4": ("libx264", {"x264-params": "bframes=3:b-adapt=0:open-gop=1"}),
    "refresh.mp4": ("libx264", {"x264-params": "intra-refresh=1"}),
    "hevc.mov": ("libx265", {"x265-params": "log-level=none:pools=none"}),
    "b-frames.avi": ("mpeg4", {"bf": "2"}),
    "vp9.webm": ("libvpx-vp9", {"deadline": "realtime"}),
    "grey.mkv": ("ffv1", {"pixels": "gray16le"}),
}


@pytest.mark.parametrize("name", VIDEOS)
def test_video_is_frame_exact_in_any_order(name, tmp_path, output, monkeypatch):
    codec, options = VIDEOS[name]
    frames = film(tmp_path / name, codec, **options)
    assert len(frames) == 60
    monkeypatch.setattr(video, "_FRAME_CACHE_BYTES", 0)
    store = source_at(tmp_path / name)
    length, rest = store.layout.chunks[0], "/0" * (frames.ndim - 1)
    for chunk in random.Random(0).sample(range(60 // length), 60 // length):
        assert store.get(f"c/{chunk}{rest}") == frames[chunk * length : (chunk + 1) * length].tobytes(), chunk
    size = (3, 1, 1, 1)[: frames.ndim]
    run(tmp_path / name, output, tw.ops.maximum(size=size), chunks=(7, 20, 64, 3)[: frames.ndim])
    assert_same(read(output), scipy.ndimage.maximum_filter(frames, size))
    assert zarr.open_array(output).metadata.dimension_names == tuple("tyxc"[: frames.ndim])


def test_video_is_decoded_from_the_nearest_key_frame_and_only_once(tmp_path, monkeypatch):
    film(path := tmp_path / "a.mp4", "libx264", sc_threshold="0")
    store, starts, original = source_at(path), [], video.VideoFile.frames_from
    monkeypatch.setattr(video.VideoFile, "frames_from", lambda self, key: starts.append(key) or original(self, key))
    for chunk in (20, 22, 21, *range(23, 30)):
        store.get(f"c/{chunk}/0/0/0")
    assert starts == [36]


@pytest.mark.parametrize("name", ["a.mp4", "index-first.mp4", "a.mkv", "a.avi"])
def test_a_video_that_is_cut_short_is_refused(name, tmp_path):
    film(path := tmp_path / name, "mpeg4", container={"movflags": "faststart"} if "first" in name else None)
    for share in (0.98, 0.6):
        cut(path, share)
        with pytest.raises(tw.RefusedError, match=f"{name}, which may be cut short"):
            source_at(path)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_video_with_a_hole_does_not_pass_for_a_shorter_one(name, tmp_path):
    film(path := tmp_path / name, "mpeg4")
    content = path.read_bytes()
    at = len(content) * 3 // 4
    path.write_bytes(content[:at] + bytes(600) + content[at + 600 :])
    with pytest.raises(tw.RefusedError, match=r"damaged at byte|frames of 60"):
        source_at(path)


def test_a_corrupt_frame_is_named(tmp_path, output):
    film(path := tmp_path / "a.mp4", "libx264")
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + b"\xff" * 400 + content[middle + 400 :])
    with pytest.raises(tw.FailedError, match=r"a\.mp4 is corrupt within"):
        run(path, output, tw.ops.copy)
