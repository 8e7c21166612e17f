"""TIFF images in parts: planes that were appended one by one, and OME-TIFFs in several files."""

import json
import os
import struct

import numpy as np
import pytest
import zarr
from support import assert_same, noise, read, run, snapshot

import tilewright as tw
from tilewright.storage.formats import array_file, raw
from tilewright.storage.locations import source_at

tifffile = pytest.importorskip("tifffile")

GREY = {"photometric": "minisblack"}
STORAGE = [{}, {"compression": "zlib", "rowsperstrip": 7}, {"tile": (16, 32)}]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small files have many chunks, ragged ones too."""
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 16 << 10)


def append(path, planes, storage=({},), **options):
    for number, plane in enumerate(planes):
        tifffile.imwrite(path, plane, append=True, **storage[number % len(storage)], **options)


@pytest.mark.parametrize("storage", [STORAGE[:1], STORAGE[1:2], STORAGE], ids=["plain", "zlib", "mixed"])
@pytest.mark.parametrize(
    ("shape", "axes", "options"),
    [
        ((7, 70, 90), "zyx", {}),
        ((7, 70, 90), "zyx", {"metadata": None, "byteorder": ">"}),
        ((4, 70, 90, 3), "zyxc", {"photometric": "rgb", "bigtiff": True}),
        ((4, 5, 70, 90), "tzyx", GREY),
        ((4, 2, 70, 90), "zcyx", {**GREY, "metadata": {"axes": "CYX"}}),
    ],
)
def test_appended_planes_are_one_array(shape, axes, options, storage, tmp_path, output):
    append(path := tmp_path / "a.tif", data := noise(shape), storage, **options)
    run(path, output, tw.ops.copy)
    assert_same(read(output), data)
    assert zarr.open_array(output).metadata.dimension_names == tuple(axes)
    with tifffile.TiffFile(path) as file:
        assert_same(np.stack([page.asarray() for page in file.pages]).reshape(shape), data)


def test_a_long_stack_is_opened_without_comparing_every_pair_of_planes(tmp_path, monkeypatch):
    append(path := tmp_path / "a.tif", noise((30, 8, 8)), metadata={"axes": "YX"})
    monkeypatch.delattr(tifffile.TiffFile, "series")
    assert source_at(path).layout.shape == (30, 8, 8)


def test_a_number_still_means_one_appended_plane(tmp_path, output):
    append(path := tmp_path / "a.tif", noise((3, 20, 30)))
    run(path / "1", output, tw.ops.copy)
    assert_same(read(output), tifffile.imread(path, series=1))


@pytest.mark.parametrize(
    ("shape", "dtype", "first", "second"),
    [
        ((8, 9), "uint16", {}, {}),
        ((8, 8), "int16", {}, {}),
        ((8, 8), "uint16", {"metadata": {"name": "image"}}, {"metadata": {"name": "labels"}}),
        ((8, 8), "uint16", {}, {"photometric": "miniswhite"}),
        ((8, 8), "uint16", {}, {"extratags": [(42113, "s", 0, "7", True)]}),  # A no-data value.
    ],
)
def test_images_that_differ_are_not_stacked(shape, dtype, first, second, tmp_path):
    if "extratags" in second:
        pytest.importorskip("rasterio")
    append(path := tmp_path / "a.tif", [noise((8, 8)), noise(shape, dtype)], [first, second])
    with pytest.raises(tw.RefusedError, match="Choose an image"):
        source_at(path)


def test_ome_images_and_truncated_series_are_not_stacked(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for position in noise((2, 8, 8)):
            file.write(position)
    append(tmp_path / "b.tif", noise((7, 5, 8, 8)), truncate=True, **GREY)
    for name in ("a.ome.tif", "b.tif"):
        with pytest.raises(tw.RefusedError, match="Choose an image"):
            source_at(tmp_path / name)


@pytest.mark.parametrize("storage", STORAGE)
def test_appended_planes_that_are_cut_short_are_refused(storage, tmp_path):
    append(path := tmp_path / "a.tif", noise((5, 70, 90)), [storage])
    for share in (0.98, 0.6):
        os.truncate(path, int(share * path.stat().st_size))
        with pytest.raises(tw.RefusedError, match=r"a\.tif, which may be cut short"):
            source_at(path)


def ome_set(folder, data, storage=({},), *, names="m{}.ome.tif", images=False, uuid="urn:uuid:{}"):
    """Writes a file for each index of the first axis: the times of one image, or else an image each."""
    count, depth, height, width = data.shape
    paths = [folder / names.format(number) for number in range(count)]
    planes = [
        f'<TiffData FirstT="{0 if images else number}" IFD="0" PlaneCount="{depth}">'
        f'<UUID FileName="{path.relative_to(folder)}">{uuid.format(number)}</UUID></TiffData>'
        for number, path in enumerate(paths)
    ]
    body = "".join(
        f'<Image ID="Image:{number}"><Pixels ID="Pixels:{number}" DimensionOrder="XYZCT" Type="{data.dtype}" '
        f'SizeX="{width}" SizeY="{height}" SizeZ="{depth}" SizeC="1" SizeT="{1 if images else count}" '
        f'PhysicalSizeX="0.5"><Channel ID="Channel:{number}" SamplesPerPixel="1"/>{text}</Pixels></Image>'
        for number, text in enumerate(planes if images else ["".join(planes)])
    )
    for number, path in enumerate(paths):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid.format(number)}">{body}</OME>'
        )
        options = storage[number % len(storage)]
        tifffile.imwrite(path, data[number], description=xml, metadata=None, **GREY, **options)
    return paths


@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.parametrize("opened", [0, 2])
@pytest.mark.parametrize("storage", [[{}], [*STORAGE, {"byteorder": ">"}]], ids=["plain", "mixed"])
def test_an_ome_tiff_in_several_files_is_one_array(depth, opened, storage, tmp_path, output):
    paths = ome_set(tmp_path, data := noise((4, depth, 70, 90)), storage)
    run(paths[opened], output, tw.ops.copy)
    assert_same(read(output), data.squeeze())
    assert_same(read(output), tifffile.imread(paths[opened]))
    array = zarr.open_array(output)
    assert array.metadata.dimension_names == tuple("tzyx" if depth > 1 else "tyx")
    assert array.attrs["pixel_size"] == {"x": 0.5}


def test_members_with_jpeg(tmp_path, output):
    pytest.importorskip("imagecodecs")
    paths = ome_set(tmp_path, noise((3, 2, 40, 50), "uint8"), [{"compression": "jpeg"}])
    run(paths[0], output, tw.ops.copy)
    assert_same(read(output), tifffile.imread(paths[0]))


def test_an_image_that_lies_wholly_in_another_file_is_read_from_there(tmp_path, output):
    paths = ome_set(tmp_path, data := noise((2, 5, 20, 30)), images=True)
    run(paths[0] / "1", output, tw.ops.copy)
    assert_same(read(output), data[1])


def test_a_chunk_reads_only_its_own_bytes(tmp_path, monkeypatch):
    store = source_at(ome_set(tmp_path, noise((3, 2, 300, 300)))[0])
    sizes, original = [], raw.read_runs
    monkeypatch.setattr(raw, "read_runs", lambda *call: sizes.append(call[2].size) or original(*call))
    assert len(store.get("c/1/0/0/0")) == sum(sizes) <= 16 << 10


@pytest.mark.parametrize("linked", [False, True])
def test_an_edit_of_any_member_is_noticed(linked, tmp_path, output):
    paths = ome_set(tmp_path, data := noise((3, 5, 40, 50)))
    if linked:
        paths[1].symlink_to(paths[1].rename(tmp_path / "elsewhere.tif"))
    assert run(paths[0], output, tw.ops.copy).objects.computed > 3
    assert run(paths[0], output, tw.ops.copy).objects.computed == 0
    for number, path in enumerate(paths):
        status, content = path.stat(), path.read_bytes()
        old = data[number, 4].tobytes()
        data[number, 4, 0, 0] += 1
        path.write_bytes(content.replace(old, data[number, 4].tobytes()))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert run(paths[0], output, tw.ops.copy).objects.computed == 1
        assert_same(read(output), data)


def test_a_member_that_is_rewritten_is_not_read_by_its_old_index(tmp_path, output):
    paths = ome_set(tmp_path, data := noise((3, 5, 40, 50)))
    store = source_at(paths[0])
    tifffile.imwrite(paths[1], data[1], compression="zlib", **GREY)
    with pytest.raises(tw.FailedError, match=r"m1\.ome\.tif was changed or removed during the run"):
        store.get("c/1/0/0/0")
    run(paths[0], output, tw.ops.copy)
    assert_same(read(output), data)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "header only": lambda path: os.truncate(path, 8),
    "half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "text": lambda path: path.write_text("not a TIFF at all"),
    "fewer pages": lambda path: tifffile.imwrite(path, noise((2, 40, 50)), **GREY),
    "other shape": lambda path: tifffile.imwrite(path, noise((5, 50, 40)), **GREY),
    "other type": lambda path: tifffile.imwrite(path, noise((5, 40, 50), "int16"), **GREY),
    "another member": lambda path: path.write_bytes(path.with_name("m2.ome.tif").read_bytes()),
}


@pytest.mark.parametrize("storage", STORAGE[:2], ids=["plain", "zlib"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_missing_or_damaged_member_is_refused_by_name(damage, storage, tmp_path, output):
    paths = ome_set(tmp_path, noise((3, 5, 40, 50)), [storage])
    run(paths[0], output, tw.ops.copy)
    before = snapshot(output)
    DAMAGE[damage](paths[1])
    with pytest.raises(tw.RefusedError, match=r"m1\.ome\.tif"):
        run(paths[0], output, tw.ops.copy, overwrite=True)
    assert snapshot(output) == before


def test_a_corrupt_strip_names_its_member(tmp_path, output):
    paths = ome_set(tmp_path, noise((3, 1, 40, 50)) % 9, STORAGE[1:2])
    paths[1].write_bytes(paths[1].read_bytes()[:-50] + bytes(50))
    with pytest.raises(tw.FailedError, match=r"corrupt within .*m1\.ome\.tif"):
        run(paths[0], output, tw.ops.copy)


def test_members_with_one_uuid_are_refused(tmp_path):
    paths = ome_set(tmp_path, noise((2, 1, 8, 8)), uuid="urn:uuid:1")
    with pytest.raises(tw.RefusedError, match=r"m0\.ome\.tif and m1\.ome\.tif the same UUID"):
        source_at(paths[0])


def test_overwrite_deletes_no_member(tmp_path, output):
    (folder := tmp_path / "set").mkdir()
    paths = ome_set(folder, noise((3, 2, 8, 8)))
    run(paths[0], output, tw.ops.copy)
    paths[1].symlink_to(paths[1].rename(output / "m1.ome.tif"))
    before = snapshot(tmp_path)
    for target in (output, folder, paths[1], paths[2]):
        with pytest.raises(tw.RefusedError):
            run(paths[0], target, tw.ops.maximum(size=3), overwrite=True)
    assert snapshot(tmp_path) == before
    assert all(source_at(paths[0]).contains_path(str(path)) for path in paths)
    assert not source_at(paths[0]).contains_path(str(folder / "other.tif"))

    paths[1].unlink()
    paths[1].symlink_to((output / "m1.ome.tif").rename(output / "9"))  # It now looks like a chunk.
    with pytest.raises(tw.RefusedError, match="could take for a part of an output"):
        run(paths[0], output, tw.ops.maximum(size=3), overwrite=True)
    assert paths[1].exists()


def micro_manager_file(path, planes, first_time, times):
    """Writes some times of a Micro-Manager stack, whose index lists the planes of its own file."""
    _, height, width = planes.shape
    summary = json.dumps({"MicroManagerVersion": "2.0.0", "Frames": times, "Prefix": "s"}).encode().ljust(100)
    content, index, extra = bytearray(40) + summary, b"", b'{"Camera": "a"}\0'
    for number, plane in enumerate(planes):
        at = len(content)
        pixels = at + 162
        end = pixels + plane.nbytes + len(extra)
        values = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: pixels, 274: 1, 277: 1, 278: height}
        values |= {279: plane.nbytes, 284: 1, 296: 1}
        content += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", tag, 4, 1, n) for tag, n in values.items())
        content += struct.pack("<HHII", 51123, 2, len(extra), pixels + plane.nbytes)
        content += struct.pack("<I", end if number + 1 < len(planes) else 0) + plane.tobytes() + extra
        index += struct.pack("<5I", 0, 0, first_time + number, 0, at)
    marks = (54773648, len(content), 483765892, 0, 99384722, 0, 2355492)
    content[:40] = b"II*\0" + struct.pack("<9I", 140, *marks, len(summary))
    path.write_bytes(content + struct.pack("<II", 3453623, len(planes)) + index)


def test_a_micro_manager_stack_in_several_files(tmp_path, output):
    data = noise((6, 20, 30))
    paths = [tmp_path / f"s_MMStack{part}.ome.tif" for part in ("", "_1", "_2")]
    for number, path in enumerate(paths):
        micro_manager_file(path, data[2 * number : 2 * number + 2], 2 * number, 6)
    run(paths[0], output, tw.ops.copy)
    assert_same(read(output), data)
    data[5] = 1
    micro_manager_file(paths[2], data[4:], 4, 6)
    run(paths[0], output, tw.ops.copy)
    assert_same(read(output), data)
    paths[1].unlink()
    with pytest.raises(tw.RefusedError, match="missing"):
        run(paths[0], output, tw.ops.copy)
