"""The pixel sizes, units, channel names and stage positions that microscopes state in a TIFF."""

import json
import struct

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage
from support import noise, run

import tilewright as tw
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import source_at

FORMAT_1 = Reading(format_1=True)
METAMORPH = (
    '<MetaData><PlaneInfo><prop id="spatial-calibration-state" type="bool" value="{}"/>'
    '<prop id="spatial-calibration-x" type="float" value="0.25"/>'
    '<prop id="spatial-calibration-y" type="float" value="0.5"/>'
    '<prop id="spatial-calibration-units" type="string" value="um"/></PlaneInfo></MetaData>'
)


def metamorph(state):
    return {"resolution": (72, 72), "description": METAMORPH.format(state), "software": "MetaSeries", "metadata": None}


@pytest.fixture
def saved(tmp_path):
    """Saves a TIFF, and returns its path."""
    tifffile = pytest.importorskip("tifffile")

    def save(shape=(6, 8), **options):
        tifffile.imwrite(tmp_path / "a.tif", noise(shape), **options)
        return tmp_path / "a.tif"

    return save


def sizes_of(path, *reading):
    attributes = read_metadata(source_at(path, *reading)).attributes
    return {
        axis: (size, attributes["pixel_size_units"][axis]) for axis, size in attributes.get("pixel_size", {}).items()
    }


@pytest.mark.parametrize(
    ("unit", "symbol"),
    {
        "inch": "in",
        "inches": "in",
        "Microns": "µm",
        "micrometer": "µm",
        r"\u00B5m": "µm",
        r"\u03BCm": "µm",
        r"\u00C5": "Å",
        "meter": "m",
        "mm": "mm",
        "Mm": "Mm",
        "feet": "ft",
        "1/nm": "1/nm",
    }.items(),
)
def test_imagej_units_become_omes_symbols(unit, symbol, saved):
    metadata = {"axes": "TYX", "unit": unit, "finterval": 3, "tunit": "hr"}
    path = saved((2, 6, 8), imagej=True, resolution=(4, 2), metadata=metadata)
    assert sizes_of(path) == {"t": (3, "h"), "y": (0.5, symbol), "x": (0.25, symbol)}


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({"resolutionunit": "INCH"}, "in"),
        ({"resolutionunit": "CENTIMETER"}, "cm"),
        ({"resolutionunit": "MILLIMETER"}, "mm"),
        ({"resolutionunit": "MICROMETER"}, "µm"),
        ({"resolutionunit": "CENTIMETER", "ome": True}, "cm"),
        ({"resolutionunit": "NONE"}, None),
        ({"resolutionunit": "INCH", "resolution": (72, 72)}, None),
        ({"resolutionunit": "INCH", "resolution": (96, 96)}, None),
        ({"resolutionunit": "INCH", "resolution": (1, 1)}, None),
        ({"resolutionunit": "INCH", "resolution": (0, 0)}, None),
        ({"resolutionunit": "CENTIMETER", "resolution": (28.35, 28.35)}, None),
        ({"resolution": (72, 72), "imagej": True, "metadata": {"unit": "inch"}}, None),
        (metamorph("on"), "µm"),
        (metamorph("off"), None),
        (metamorph("&"), None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 0}}, "µm"),
    ],
)
def test_a_resolution_is_a_pixel_size_unless_it_is_a_default(options, unit, saved):
    path = saved(**{"resolution": (4, 2), **options})
    assert sizes_of(path) == ({"y": (0.5, unit), "x": (0.25, unit)} if unit else {})


def test_format_1_knows_only_the_sizes_that_it_did(saved):
    assert sizes_of(saved(resolution=(4, 2), resolutionunit="CENTIMETER"), FORMAT_1) == {}
    path = saved(imagej=True, resolution=(4, 2), metadata={"unit": "micron", "yunit": "meter"})
    assert sizes_of(path, FORMAT_1) == {"y": (0.5, "meter"), "x": (0.25, "µm")}


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"ome": True, "metadata": {"Channel": {"Name": ["DAPI", "GFP"]}}}, ["DAPI", "GFP"]),
        ({"ome": True, "metadata": {"Channel": [{}, {"Fluor": "GFP"}]}}, ["", "GFP"]),
        ({"ome": True, "metadata": {}}, None),
        ({"imagej": True, "metadata": {"Labels": ["DAPI", "GFP"] * 3}}, ["DAPI", "GFP"]),
        ({"imagej": True, "metadata": {"Labels": list("abcdef")}}, None),
    ],
)
def test_channel_names(options, names, saved):
    path = saved((3, 2, 6, 8), **options | {"metadata": {"axes": "ZCYX", **options["metadata"]}})
    assert read_metadata(source_at(path)).attributes.get("channel_names") == names


@tw.task(halo=0, drop_axes="c")
def brightest(tile):
    return tile.max(0)


@tw.task(halo=0, drop_axes="c", add_axes={0: ("c", 2)})
def extremes(tile):
    return np.stack([tile.min(0), tile.max(0)])


@pytest.mark.parametrize(
    ("step", "kept"),
    [(tw.ops.threshold(level=9), True), (tw.ops.downsample(factor=2), True), (brightest, False), (extremes, False)],
)
def test_channel_names_last_as_long_as_their_axis(step, kept, saved, output):
    run(saved((2, 6, 8), ome=True, metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}), output, step)
    assert zarr.open_array(output).attrs.get("channel_names") == (["DAPI", "GFP"] if kept else None)


def save_micro_manager(path, data, **stated):
    """Writes (time, position, slice, channel, y, x) in Micro-Manager's layout, with its index of planes."""
    *counts, height, width = data.shape
    summary = dict(zip(("Frames", "Positions", "Slices", "Channels"), counts, strict=True))
    text = json.dumps({"MicroManagerVersion": "2.0.0", **summary, **stated}).encode()
    content = bytearray(40) + text + bytes(len(text) % 2)
    first, index, notes = len(content), b"", b'{"Camera": "A"}\0'
    for t, position, z, c in np.ndindex(*counts):
        plane, start = data[t, position, z, c].astype("<u2").tobytes(), len(content)
        tags = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: start + 162, 274: 1, 277: 1, 278: height}
        entries = [(code, 4, 1, value) for code, value in (tags | {279: len(plane), 284: 1, 296: 3}).items()]
        entries.append((51123, 2, len(notes), start + 162 + len(plane)))
        is_last = (t, position, z, c) == tuple(count - 1 for count in counts)
        content += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", *entry) for entry in entries)
        content += struct.pack("<I", 0 if is_last else start + 162 + len(plane) + len(notes)) + plane + notes
        index += struct.pack("<5I", c, z, t, position, start)
    header = (first, 54773648, len(content), 483765892, 0, 99384722, 0, 2355492, len(text))
    content[:40] = b"II*\0" + struct.pack("<9I", *header)
    path.write_bytes(content + struct.pack("<II", 3453623, len(index) // 20) + index)
    return path


def test_micro_manager_states_positions_sizes_and_channels(saved, tmp_path, output):
    data = noise((2, 3, 4, 2, 6, 8))
    stated = {"PixelSize_um": 0.65, "z-step_um": -2, "Interval_ms": 500, "ChNames": ["DAPI", "GFP"]}
    run(path := save_micro_manager(tmp_path / "a_MMStack.ome.tif", data, **stated), output, tw.ops.copy)
    array = zarr.open_array(output)
    assert np.array_equal(array[:], data)
    assert (array.metadata.dimension_names, array.chunks[1]) == (("t", "position", "z", "c", "y", "x"), 1)
    assert array.attrs["channel_names"] == ["DAPI", "GFP"]
    assert sizes_of(path) == {"t": (500, "ms"), "z": (2, "µm"), "y": (0.65, "µm"), "x": (0.65, "µm")}
    run(path, filtered := tmp_path / "filtered.zarr", tw.ops.maximum(17))
    assert (zarr.open_array(filtered)[:] == data.max((2, 4, 5), keepdims=True)).all()  # Positions stay apart.
    old = read_metadata(source_at(path, FORMAT_1))
    with tifffile.TiffFile(path) as file:  # By its version, tifffile calls the positions "tile" or "R".
        assert (old.names[1], old.layout.chunks[1], old.attributes) == (file.series[0].dims[1], 3, {})
    assert sizes_of(save_micro_manager(tmp_path / "b_MMStack.ome.tif", data, PixelSize_um=0, Interval_ms=0)) == {}


def test_one_sigma_leaves_positions_apart_and_each_can_become_an_image(tmp_path, output):
    data = noise((2, 3, 4, 2, 6, 8))
    path = save_micro_manager(tmp_path / "a_MMStack.ome.tif", data, PixelSize_um=0.65, ChNames=["DAPI", "GFP"])
    with pytest.raises(tw.RefusedError, match=r"name the output \.zarr.*export .* --region position=0:1"):
        run(path, tmp_path / "all.ome.zarr", tw.ops.gaussian(sigma=1))
    run(path, output, tw.ops.gaussian(sigma=1))
    smooth = zarr.open_array(output)[:]
    np.testing.assert_allclose(smooth, ndimage.gaussian_filter(data.astype(float), (0, 0, 1, 0, 1, 1)), atol=0.51)
    pytest.importorskip("imagecodecs")
    tw.export(output, tmp_path / "one.ome.tif", region={"position": slice(1, 2)})
    run(tmp_path / "one.ome.tif", image := tmp_path / "one.ome.zarr", tw.ops.copy)
    assert np.array_equal(zarr.open_array(image / "0")[:], smooth[:, 1].swapaxes(1, 2))
    assert labels_of(image) == ["DAPI", "GFP"]
    assert zarr.open_array(image / "0").attrs["pixel_size"] == {"y": 0.65, "x": 0.65}


def labels_of(image):
    return [channel["label"] for channel in zarr.open_group(image).attrs["ome"]["omero"]["channels"]]


def test_a_single_channel_keeps_its_name(saved, output, tmp_path):
    run(
        saved((5, 6, 8), ome=True, metadata={"axes": "ZYX", "Channel": {"Name": "DAPI"}}), output, tw.ops.median(size=3)
    )
    run(output, image := tmp_path / "a.ome.zarr", tw.ops.downsample())
    assert labels_of(image) == ["DAPI"]


def test_an_lsm_file_states_its_sizes_and_channels(tmp_path, output):
    tifffile = pytest.importorskip("tifffile")
    data, path = noise((5, 3, 6, 8), "uint8"), tmp_path / "a.lsm"
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    stated = {"MagicNumber": 0x0400494C, "StructureSize": info.nbytes, "VoxelSizeZ": 2e-6, "TimeIntervall": 9}
    stated |= dict(zip(("DimensionZ", "DimensionChannels", "DimensionY", "DimensionX"), data.shape, strict=True))
    for field, value in (stated | {"VoxelSizeX": 1.1e-7, "VoxelSizeY": 2.2e-7, "OffsetChannelColors": 1 << 16}).items():
        info[field] = value
    how = {"photometric": "minisblack", "planarconfig": "separate", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        for plane in data:
            file.write(plane, extratags=[(34412, "B", info.nbytes, info.tobytes())], **how)
            file.write(plane[:, ::2, ::2], subfiletype=1, **how)
    colours = struct.pack("<6I12x", 61, 3, 3, 24, 36, 0) + b"\5\0\0\0DAPI\0\4\0\0\0GFP\0\4\0\0\0Cy5\0"
    path.write_bytes(path.read_bytes().ljust(1 << 16, b"\0") + colours)
    run(path, output, tw.ops.copy)
    assert np.array_equal(zarr.open_array(output)[:], data)
    assert zarr.open_array(output).attrs["channel_names"] == ["DAPI", "GFP", "Cy5"]
    assert sizes_of(path) == {"z": (2, "µm"), "y": (0.22, "µm"), "x": (0.11, "µm")}
    assert sizes_of(path, FORMAT_1) == {}


def test_a_slide_is_its_scan_with_its_pixel_size(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    scan, path = noise((64, 96, 3), "uint8"), tmp_path / "slide.svs"
    how = {"description": "Aperio Image Library v11\r\n96x64|AppMag = 20|MPP = 0.4990|Left = 2", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(scan, tile=(32, 32), **how)
        file.write(scan[::8, ::8], **how)
        file.write(scan[::2, ::2], tile=(32, 32), **how)
        file.write(scan[:9, :9], subfiletype=1, **how)
    run(path, image := tmp_path / "slide.ome.zarr", tw.ops.copy)
    assert np.array_equal(zarr.open_array(image / "0")[:], scan.transpose(2, 0, 1))
    assert sizes_of(path) == {"y": (0.499, "µm"), "x": (0.499, "µm")}
    assert (read_metadata(source_at(path / "1")).layout.shape, sizes_of(path / "1")) == ((8, 12, 3), {})


@pytest.mark.parametrize(("name", "width"), [("thumbnail", 4), ("macro image", 12), ("label", 8), ("other", 4)])
def test_an_ome_tiff_needs_no_number_for_the_sake_of_its_thumbnail(name, width, tmp_path):
    with pytest.importorskip("tifffile").TiffWriter(path := tmp_path / "a.ome.tif") as file:
        file.write(noise((2, 6, 8)))
        file.write(noise((6, width), "uint8"), metadata={"Name": name})
    if name in ("label", "other"):
        with pytest.raises(tw.RefusedError, match="Choose an image"):
            source_at(path)
    else:
        assert read_metadata(source_at(path)).layout.shape == (2, 6, 8)


def test_a_pyramid_halves_a_plane_whose_size_is_not_known(saved, output):
    run(saved((8, 8, 8), ome=True, metadata={"axes": "ZYX", "PhysicalSizeZ": 2}), output, tw.ops.copy, pyramid=2)
    assert [zarr.open_array(output / level).shape for level in "12"] == [(8, 4, 4), (4, 2, 2)]


def test_other_axes_are_named_by_words_with_any_version_of_tifffile(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise((2, 5, 6, 7)), metadata={"axes": "AHYX"})
    assert read_metadata(source_at(path)).names == ("angle", "lifetime", "y", "x")
